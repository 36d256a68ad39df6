"""kiln trains, fine-tunes and runs language models.

Each keyword is a flag of the `kiln` command, with underscores for its dashes. Bad input raises
ValueError, an unknown keyword TypeError, and any other failure RuntimeError.
"""

from kiln._command import convert, evaluate
from kiln._model import Answer, Model
from kiln._train import Run, train

__all__ = ["Answer", "Model", "Run", "convert", "evaluate", "train"]
