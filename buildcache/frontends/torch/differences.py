"""Says how one program differs from another."""

from itertools import zip_longest

from buildcache.frontends.torch.program import Program, argument_text, flat, is_value


def first_difference(old: Program, new: Program, names: list[str]) -> str:
    """`names` are those of the new one's inputs."""
    if (old.arguments, len(old.inputs)) == (new.arguments, len(new.inputs)):
        for name, before, after in zip(names, old.inputs, new.inputs, strict=True):
            if str(before) != str(after):
                kind = "shape" if before.dtype == after.dtype else "type"
                return f"{kind}: {name} {before} → {after}"
            if before != after:
                return f"strides: {name} {before.strides} → {after.strides}"
    for number, (then, now) in enumerate(zip_longest(old.steps, new.steps), 1):
        if then is None or now is None or then.operator != now.operator:
            change = " → ".join(step.operator if step else "none" for step in (then, now))
            return f"operator {number}: {change}"
    changes = [
        (any(map(is_value, flat(now.arguments.get(name)))), number, now.operator, name, then, now)
        for number, (then, now) in enumerate(zip(old.steps, new.steps, strict=True), 1)
        for name in {**then.arguments, **now.arguments}
        if repr(then.arguments.get(name)) != repr(now.arguments.get(name))
    ]
    if not changes:
        return "structure: the inputs, the outputs or the sizes allowed changed"
    flows, number, operator, name, then, now = min(changes, key=lambda change: change[:2])
    was, has = (argument_text(step.arguments.get(name, "unset")) for step in (then, now))
    kind = "dataflow" if flows else "scalar"
    return f"{kind}: {name} of operator {number} ({operator}) {was} → {has}"
