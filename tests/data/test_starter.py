"""The starter set: its prompts, the templates that they go through, and the topics that older runs keep."""

import pytest
from transformers import LlamaConfig

from retention_trainer.checkpoint import state
from retention_trainer.data.folding import folded
from retention_trainer.data.starter import TOPICS, starter_rows
from retention_trainer.migrations import as_first_release
from retention_trainer.objectives.generative.causal_lm import CausalLM
from retention_trainer.tasks.inputs import Inputs

from .. import tiny, tiny_chat

REFUSES_SYSTEM = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + tiny.CHATML
DROPS_SYSTEM = "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}" + tiny.CHATML
CONVERSATIONS = [row["prompt"] for row in starter_rows(["multi_turn"])]


@pytest.fixture
def read(make_config):
    def read(path, tokenizer):
        objective = CausalLM(tokenizer, LlamaConfig(), make_config())
        return Inputs(tiny.skill_rows("new")[:3], None, {"general": path}, objective)

    return read


def test_each_topic_has_160_prompts_and_none_repeats():
    prompts = {topic: [folded(str(row["prompt"])) for row in starter_rows([topic])] for topic in TOPICS}
    assert set(map(len, prompts.values())) == {160}
    assert len(set().union(*prompts.values())) == 1440


def test_conversations_alternate_and_end_with_the_user():
    assert {"".join(turn["role"][0] for turn in turns) for turns in CONVERSATIONS} == {"uau", "suau", "uauau"}


@pytest.mark.parametrize(
    ("template", "system_turns"),
    [(tiny.CHATML, 36), (REFUSES_SYSTEM, 0), (DROPS_SYSTEM, 0)],
    ids=["takes", "refuses", "drops"],
)
def test_every_turn_reaches_the_model_whatever_the_template_does_with_a_system_turn(read, template, system_turns):
    inputs = read("starter:multi_turn", tokenizer := tiny.make_tokenizer(template))
    (task,) = inputs.tasks
    assert task.own_answers and len(task.held_out) == 32
    (warning,) = inputs.warnings.messages  # One topic alone is too small to be kept.
    assert "fewer than 59 distinct held-out rows" in warning
    text = "".join(
        tokenizer.decode(item.row.input_ids.tolist()) for item in task.replay + task.validation + task.held_out
    )
    assert all(turn["content"] in text for turns in CONVERSATIONS for turn in turns)
    assert text.count("<|start|>system") == system_turns


def test_the_first_encoding_keeps_its_seven_topics_and_their_roles(make_config):
    # From a checkpoint that a release wrote with this tokenizer. Each covers a task's tokens, role by role.
    released = {
        "general/chat": "2d59a2858f5f7d1a5fde9a32b9ade934",
        "general/code": "6904719225e42006e6af8d3a3b7b089a",
        "general/instructions": "1257db472791cb0251297969df5178bc",
        "general/languages": "a9c374cd88ecc819389620915d1950f2",
        "general/reasoning": "c5fa773e9f9ce7260c539cc9def315b0",
        "general/refusals": "26f67840381bbb156c73af57f0c6a28a",
        "general/tools": "cdd39902546f3b33813619dae7c58e59",
    }
    roles, protected = as_first_release({"general": "starter"}, None)
    objective = CausalLM(tiny_chat.make_tokenizer(), LlamaConfig(), make_config())
    settings = state.describe(
        Inputs(tiny.skill_rows("new")[:3], None, protected, objective, roles=roles), "old", "all"
    )
    assert settings["the list of tasks"] == list(released)
    assert {name: settings[f'the data of task "{name}"'] for name in released} == released
