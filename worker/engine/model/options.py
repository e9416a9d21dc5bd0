"""What the operator says about the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelOptions:
    """Each field is the setting of the same name, which docs/configuration.md explains."""

    model_id: str | None = None
    tokenizer_id: str | None = None
    tokenizer_revision: str | None = None
    served_model_name: str | None = None
    max_input_length: int | None = None
    max_total_length: int | None = None
    model_prompt_format: str | None = None
    model_output_format: str | None = None
    chat_template_file: Path | None = None
    allow_user_template: bool = False
    use_stop_sequences: bool = False
    stop_words_str: Sequence[str] = ()
    stop_words_list: Sequence[list[int]] = ()
    force_stop_words: bool = False
