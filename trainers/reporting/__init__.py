"""Terminal output, tables, plots, the HTML report and wandb."""
