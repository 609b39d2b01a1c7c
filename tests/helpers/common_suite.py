"""transformers' own common model tests, on a mixed plan. tests/slow/test_common_suite.py fetches them and runs this."""

import os
import sys
import types
import unittest

import torch
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from strata import StrataForCausalLM, StrataModel

from helpers.tiny import random_ids, tiny_config

# The source distribution has only the top folder of the tests. Of the rest, the common tests import two base classes.
for module, members in {
    "": {"__path__": [os.environ["TRANSFORMERS_TESTS"]]},
    ".exporters": {},
    ".exporters.test_export": {"ExportTesterMixin": type("ExportTesterMixin", (), {})},
    ".generation": {},
    ".generation.test_utils": {"GenerationTesterMixin": type("GenerationTesterMixin", (), {})},
}.items():
    sys.modules["upstream" + module] = types.ModuleType("upstream" + module)
    vars(sys.modules["upstream" + module]).update(members)

MODEL_MAPPING_NAMES["strata"] = "StrataModel"  # by this table the tests know that a model has no loss

from upstream import test_modeling_common  # noqa: E402


class Inputs:
    batch_size, seq_length, is_training = 3, 12, True
    num_hidden_layers, num_attention_heads, hidden_size, vocab_size = 2, 6, 24, 97

    def get_config(self):
        plan = [["LOCAL", "GLOBAL", "LOCAL"], ["GLOBAL", "LOCAL", "GLOBAL"]]
        settings = {"position_embedding": "rotary", "initializer_range": 0.02, "head_dim": 4}
        return tiny_config(num_hidden_layers=2, head_modes=plan, **settings)

    def prepare_config_and_inputs_for_common(self):
        mask = torch.arange(self.seq_length) < torch.tensor([[12], [9], [5]])
        ids = random_ids(self.batch_size, self.seq_length)
        return self.get_config(), {"input_ids": ids, "attention_mask": mask.long()}


class TestStrata(test_modeling_common.ModelTesterMixin, test_modeling_common.GenerationTesterMixin, unittest.TestCase):
    all_model_classes = (StrataModel, StrataForCausalLM)
    model_tester = Inputs()

    def _prepare_for_class(self, inputs, model_class, return_labels=False):
        labels = {"labels": inputs["input_ids"]} if return_labels and model_class is StrataForCausalLM else {}
        return {name: tensor.clone() if torch.is_tensor(tensor) else tensor for name, tensor in inputs.items()} | labels
