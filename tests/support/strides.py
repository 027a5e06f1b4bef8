"""Ways to give a tensor other strides or another alignment, keeping its values."""

import torch


def offset_by_one(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def rows_apart(tensor):
    return (
        torch.cat([tensor, tensor, tensor], -1)[..., : tensor.shape[-1]] if tensor.ndim else tensor
    )


def rows_one_apart(tensor):
    return torch.cat([tensor, tensor[..., :1]], -1)[..., :-1] if tensor.ndim else tensor


def elements_apart(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def reversed_dimensions(tensor):
    order = list(range(tensor.ndim))[::-1]
    return tensor.permute(order).contiguous().permute(order)


LAYOUTS = [offset_by_one, rows_apart, rows_one_apart, elements_apart, reversed_dimensions]
