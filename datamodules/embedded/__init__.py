"""12,000 images of Fashion-MNIST, so that certlight runs without a network. See NOTICE."""
