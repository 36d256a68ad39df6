"""kiln trains, fine-tunes and runs language models. This package carries the `kiln` command."""
