"""The configs that the sweep tries for a rule."""

from collections.abc import Iterator

from switch_kernels.runtime.tuning import Config, Rule

_RANGES = {"rows": (2, 256), "columns": (16, 256), "depth": (16, 512), "warps": (2, 8)}


def neighbours(config: Config) -> Iterator[Config]:
    """The configs that differ by one step in one field that the kernel uses."""
    ranges = _RANGES | ({"piece": (16, config.columns)} if config.piece else {"programs": (1, 32)})
    for name, (least, most) in ranges.items():
        value = getattr(config, name)
        steps = (value // 2, value * 2)
        yield from (config._replace(**{name: v}) for v in steps if least <= v <= most)
    if config.stages > 1:
        steps = (config.stages - 1, config.stages + 1)
        yield from (config._replace(stages=stages) for stages in steps if stages > 1)
    if config.ahead:
        yield from (config._replace(ahead=a) for a in (config.ahead - 1, config.ahead + 1) if a)
    if config.piece:
        yield from (config._replace(descriptors=d) for d in range(3) if d != config.descriptors)
        yield from (config._replace(programs=p) for p in range(3) if p != config.programs)


def families(rule: Rule, config: Config) -> Iterator[Config]:
    """Tile shapes that no single step leads between: one large program on a multiprocessor, or two
    smaller ones, each of which hides its epilogue behind the other's products.
    """
    if not config.piece:  # the router's
        for rows, warps in ((32, 4), (64, 4), (128, 8)) if rule.max_tokens > 128 else ():
            yield config._replace(rows=rows, warps=warps)
        return
    if rule.max_tokens <= 8 or rule.operands == "split":
        return
    halves = 2 if rule.kernel == "hidden_swiglu" else 1
    for rows, columns, warps, stages, programs in (
        (128, 256, 8, 4, 0),
        (128, 256, 8, 4, 1),
        (128, 256, 8, 3, 1),
        (128, 128, 8, 3, 0),
        (128, 128, 4, 3, 0),
        (128, 128, 8, 5, 1),
        (256, 128, 8, 4, 0),
        (64, 256, 4, 2, 0),
        (64, 128, 4, 3, 0),
    ):
        for descriptors in (1, 2):
            tile = {"rows": rows, "columns": columns // halves, "warps": warps, "stages": stages}
            yield config._replace(**tile, programs=programs, descriptors=descriptors)
