"""The matrix weights that stay in high precision although nobody chose that."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from torch import Tensor, nn

from torchfp8._conversion import names
from torchfp8._conversion.experts import NOT_MATRICES
from torchfp8._conversion.roles import Role
from torchfp8._conversion.selection import default_exclusion, obstacle
from torchfp8._conversion.sites import Site

MOST_LEFT_UNANNOUNCED = 0.2


def bare_matrices(
    model: nn.Module, sites: Sequence[Site]
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The matrices and stacks of matrices that belong to no site, with their modules and names."""
    listed = {id(weight) for site in sites for weight in site.stored_weights()}
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            is_new = id(parameter) not in listed
            if is_new and not name.endswith("bias") and _is_matrix(module, parameter):
                listed.add(id(parameter))
                yield module, name, parameter


def bare_matrix_reason(parameter: Tensor) -> str:
    if parameter.dim() > 2:
        return "stacks of weights convert only in known experts, or where a grouped GEMM takes them"
    return "it is a bare parameter, not a linear layer"


def warnings_of(
    model: nn.Module,
    sites: Sequence[Site],
    taken: Container[Site],
    skipped: Container[Site],
    skip: Sequence[str],
) -> Iterator[str]:
    """One, if much is left that one would expect in FP8: neither the default nor `skip` left it."""
    sizes: Counter[str | None] = Counter()
    examples: dict[str | None, str] = {}
    for site in sites:
        excluded = None if site in taken else default_exclusion(site)
        if site not in skipped and (excluded is None or site.role is Role.EXPERT):
            reason = obstacle(site) or excluded
            sizes[reason] += math.prod(site.shape)
            examples.setdefault(reason, site.name)
    # A bare matrix of two dimensions is as often a table of positions.
    for _, name, parameter in bare_matrices(model, sites):
        if parameter.dim() > 2 and not any(names.matches(pattern, name) for pattern in skip):
            sizes[bare_matrix_reason(parameter)] += parameter.numel()
            examples.setdefault(bare_matrix_reason(parameter), name)
    total = sizes.total()
    del sizes[None]
    if sizes.total() > MOST_LEFT_UNANNOUNCED * total:
        [(reason, _)] = sizes.most_common(1)
        yield (
            f"{sizes.total() / total:.0%} of this {type(model).__name__}'s matrix weights stay in "
            f"high precision, such as {examples[reason]}: {reason}. "
            "print(torchfp8.summary(model)) lists them. Name them in skip= to end this warning."
        )


def _is_matrix(module: nn.Module, parameter: Tensor) -> bool:
    """A side of 1 marks what is broadcast and added, such as a table of positions."""
    return (
        not isinstance(module, NOT_MATRICES)
        and not nn.parameter.is_lazy(parameter)
        and parameter.dim() > 1
        and min(parameter.shape) > 1
    )
