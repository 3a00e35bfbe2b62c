"""Config keys, and the parsing of config files and arguments."""
