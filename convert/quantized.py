"""Where a quantized checkpoint is loaded, and whether it stays quantized there."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig

from strata.errors_strata import StrataError

_GPUS = ("cuda", "xpu")
_NEED_A_GPU = ("fp8", "mxfp4")  # transformers can also dequantize these as it loads them


def _device_map(device: torch.device | None) -> dict[str, torch.device] | None:
    """For quantized weights, which are laid out for the device that they are loaded on.

    Without a `device` it is the GPU. If there is none either, the quantizer chooses.
    """
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True)
        if device is None or device.type not in _GPUS:
            return None
    return {"": device}


def placed_on(places: dict[str, torch.device] | None) -> dict[str, Any]:
    """Keywords for `from_pretrained`. On a GPU it would also swap the other layers for kernels from the Hub."""
    return {"device_map": places, "use_kernels": False}


def forget_quantized_form(model: Any) -> None:
    """For a model that was dequantized as it loaded. transformers 5.17 would half undo that when it is saved."""
    for part in filter(None, [model, getattr(model, "stock", None)]):
        vars(part).pop("_weight_conversions", None)


@dataclass(frozen=True)
class Quantized:
    """The `quantization_config` of a checkpoint."""

    fields: dict[str, Any]

    @classmethod
    def read(cls, config_file: Path) -> "Quantized | None":
        config = PreTrainedConfig.get_config_dict(str(config_file))[0]
        fields = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        return cls(fields) if fields else None

    @property
    def method(self) -> str:
        return str(self.fields.get("quant_method", "bitsandbytes"))  # its early checkpoints name none

    def is_dequantized(self, dtype: torch.dtype | None) -> bool:
        """Only a dtype that the user names does that, and then on every machine."""
        return dtype is not None and self.method in _NEED_A_GPU

    def settings(self, dtype: torch.dtype | None, device: torch.device | None) -> dict[str, Any]:
        """Keywords for `from_pretrained`. Where the weights cannot run, that would dequantize them unasked."""
        if self.is_dequantized(dtype):
            return {"quantization_config": AutoQuantizationConfig.from_dict(self.fields | {"dequantize": True})}
        places = _device_map(device)
        if self.method in _NEED_A_GPU and (places is None or places[""].type not in _GPUS):
            raise self._refusal("runs only on a GPU")
        quantizer = AutoHfQuantizer.from_config(dict(self.fields), pre_quantized=True)
        quantizer.validate_environment(device_map=places, weights_only=True)
        if getattr(quantizer.quantization_config, "dequantize", False):
            raise self._refusal("transformers cannot run with this machine's GPU and libraries")
        return placed_on(places)

    def _refusal(self, cause: str) -> StrataError:
        way_out = "Use the checkpoint that they were quantized from."
        if self.method in _NEED_A_GPU:
            way_out = "Use a GPU that has their kernels, or pass --dtype bfloat16 to dequantize them, at a larger size."
        return StrataError(f"its weights are quantized with {self.method}, which {cause}. {way_out}")
