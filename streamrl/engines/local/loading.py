"""Loading a model for inference, with the fastest kernels that its device and role allow."""

import torch
from transformers import PreTrainedModel

from streamrl.config import AdvisorConfig, ModelConfig
from streamrl.engines.local.cpu_linear import Int8Linear, PackedLinear, replace_linears, speed_up_few_rows
from streamrl.modeling.devices import Device
from streamrl.modeling.fusing import fuse_layers
from streamrl.modeling.loading import load_model, prepare_model, read_model
from streamrl.modeling.precision import judges_in_int8


def load_for_inference(config: ModelConfig, device: Device) -> PreTrainedModel:
    if device.torch.type == "cuda":
        model = load_model(config.model, device, device.dtype)
        fuse_layers(model)
        return model
    # The policy's weights are replaced as it trains, and are never quantised when it is evaluated.
    frozen = isinstance(config, AdvisorConfig)
    int8 = frozen and judges_in_int8(config.model, device.torch)
    if int8 or (frozen and device.dtype is torch.bfloat16):
        model = read_model(config.model, torch.bfloat16, mapped=False)
        replace_linears(model, Int8Linear if int8 else PackedLinear)
        model = prepare_model(model.float() if int8 else model, device, exact=False)
    else:
        model = load_model(config.model, device, device.dtype)
    speed_up_few_rows(model)
    return model
