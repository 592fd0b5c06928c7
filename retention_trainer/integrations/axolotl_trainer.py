"""`RetentionMixin` for axolotl, which writes to `output_dir` itself, before training and after it."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoint.contents import MODEL_FILES, named_in
from ..checkpoint.record import FileRecord
from ..checkpoint.refusals import is_inside
from ..checkpoint.results import has_users_card, remove_results
from ..mixin import RetentionMixin
from ..modeling.weights import fingerprint
from ..report.card import CARD_NAME

#: What axolotl adds to a checkpoint.
_CHECKPOINT_FILES = ("tokens_state.json", "balanced_sampler.json")


class AxolotlRetentionMixin(RetentionMixin):
    """Records the files that axolotl writes as the run's own, and judges the model that axolotl has saved.

    axolotl saves the tokenizer and configs, calls `train`, saves the model, and then calls `create_model_card` or
    `push_to_hub`. Those two give the verdict, since a plugin's last hook comes after the process group is destroyed.
    """

    def take_output_dir(self, resume: str | None) -> None:
        """Refuse an `output_dir` that holds a result, or clear it, before axolotl writes over its files."""
        output, folder = self._output, self._output.path
        with output.lock.together(folder):
            if self.args.should_save and not any(folder.rglob("*.safetensors")):
                FileRecord(folder).remove(named_in(folder, MODEL_FILES))  # A run left these, and saved no weights.
            checkpoint = output.claim(self._run.args, resume, self._inputs.warnings)
            if self.args.should_save and not is_inside(checkpoint, folder):
                remove_results(folder, with_stages=True)
        self._hosts_files = MODEL_FILES if has_users_card(folder) else (*MODEL_FILES, CARD_NAME)
        output.is_taken = True
        self.add_callback(_AdoptCheckpointFiles())
        self.accelerator.wait_for_everyone()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.wait_for_everyone()  # Every process writes the tokenizer's files.
        self._adopt_files()
        try:
            result = super().train(*args, **kwargs)
            if self.args.should_save:
                self._objective.save(self.model, self._output.path)  # What `save_pretrained` will leave out.
            return result
        finally:
            self._adopt_files()  # On Ctrl-C too, when axolotl saves the model.

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self._judged is None:
            self._judge_saved()
        super().create_model_card(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self._judge_saved()
        return self._upload(*args, **kwargs)

    def _judge_saved(self) -> None:
        self.accelerator.wait_for_everyone()
        self._adopt_files()
        self._saved = fingerprint(self.model)
        try:
            report = self.check()
        except Exception as error:  # axolotl ignores some kinds of error here, and would end with no verdict.
            raise RuntimeError(
                f"The model is saved in {self.args.output_dir}, but was not judged. Run retention-trainer check."
            ) from error
        if self.is_world_process_zero():
            print(report)

    def _adopt_files(self) -> None:
        if self.args.should_save:
            FileRecord(self._output.path).adopt(named_in(self._output.path, self._hosts_files))


class _AdoptCheckpointFiles(TrainerCallback):
    """Records what axolotl adds to a checkpoint, so that `save_total_limit` removes the whole folder."""

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.should_save:
            folder = Path(args.output_dir)
            FileRecord(folder).adopt(named_in(folder / f"checkpoint-{state.global_step}", _CHECKPOINT_FILES))
