"""The `audio` command: attacks on speaker verification, wake-word detection and speech recognition."""
