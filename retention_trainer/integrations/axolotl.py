"""The axolotl plugin."""

from functools import partialmethod
from typing import Any

from axolotl.integrations.base import BasePlugin, PluginManager
from axolotl.utils.train import determine_last_checkpoint
from pydantic import BaseModel

from ..errors import InputError
from .axolotl_settings import LORA_KERNELS, mixin_arguments
from .axolotl_trainer import AxolotlRetentionMixin


class RetentionArgs(BaseModel):
    """The keys that the plugin adds to a config. `mixin_arguments` checks them."""

    protect: Any = None
    benchmarks: Any = None
    retention: Any = None


class RetentionPlugin(BasePlugin):
    """Trains axolotl's model under `RetentionMixin`, and judges it once axolotl has saved it.

    Example:
        plugins: [retention_trainer.integrations.axolotl.RetentionPlugin]
        protect: {general: starter}
    """

    def get_input_args(self) -> str:
        return f"{__name__}.{RetentionArgs.__name__}"

    def register(self, cfg: Any) -> None:
        mixin_arguments(cfg)  # Refuse a bad config before its data is tokenised.
        cfg.update(dict.fromkeys(LORA_KERNELS, False))  # axolotl turns on those that are unset.

    def pre_model_load(self, cfg: Any) -> None:
        # axolotl takes the first trainer that a plugin offers, so either that plugin or this one would be ignored.
        for name, plugin in PluginManager.get_instance().plugins.items():
            if plugin is not self and plugin.get_trainer_cls(cfg):
                raise InputError(
                    f"plugins: {name} brings a trainer of its own, and only one can train. Remove it, or remove "
                    "RetentionPlugin and run retention-trainer repair afterwards."
                )

    def post_model_load(self, cfg: Any, model: Any) -> None:
        self._do_sample = model.generation_config.do_sample

    def get_trainer_cls(self, cfg: Any) -> type:
        from axolotl.core.trainers import AxolotlTrainer  # Not before every plugin has added its arguments.

        class RetentionAxolotlTrainer(AxolotlRetentionMixin, AxolotlTrainer):
            __init__ = partialmethod(AxolotlRetentionMixin.__init__, **mixin_arguments(cfg))

        return RetentionAxolotlTrainer

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        if not isinstance(trainer, AxolotlRetentionMixin):
            raise InputError(
                f"plugins: {type(trainer).__name__} has taken the trainer's place, and would protect nothing. Remove "
                "the plugin that brings it."
            )
        # axolotl has turned sampling on, which would change the saved model's answers whatever its weights.
        trainer.model.generation_config.do_sample = self._do_sample
        trainer.take_output_dir(determine_last_checkpoint(cfg))
