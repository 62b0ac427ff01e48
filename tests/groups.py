"""Scored groups for the trainer's tests."""

import random

import torch

from streamrl.learning.ranks import Ranks
from streamrl.messages import Group, Rollout, ScoredGroup
from streamrl.modeling.devices import Device
from tests import tiny

ALONE = Ranks(Device(torch.device("cpu"), torch.float32))


@torch.no_grad()
def make_groups(sampler_model, count, temperature=0.6, size=4, seed=0):
    """Random tokens and rewards, with the log-probs that `sampler_model` gives those tokens."""
    draw = random.Random(seed)
    groups = []
    for _ in range(count):
        prompt = draw.choices(range(250), k=draw.randint(2, 9))
        # A small alphabet makes some responses begin alike.
        responses = [draw.choices(range(3), k=draw.randint(1, 8)) for _ in range(size)]
        logprobs = [tiny.stock_logprobs(sampler_model, prompt, each, temperature).tolist() for each in responses]
        rollouts = [Rollout(ids, values, 0, False) for ids, values in zip(responses, logprobs, strict=True)]
        groups.append(ScoredGroup(Group(prompt, rollouts), [draw.uniform(0, 100) for _ in range(size)]))
    return groups


@torch.no_grad()
def perturb(model, scale, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter += scale * torch.randn(parameter.shape, generator=generator)
    return model
