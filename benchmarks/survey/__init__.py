"""Times every objective, attack and certifier through the library and the command line, at two problem sizes."""
