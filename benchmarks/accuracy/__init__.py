"""The accuracy study: what each format does to training. See docs/choosing-a-format.md."""
