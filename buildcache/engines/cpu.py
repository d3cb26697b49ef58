"""Names this machine's instruction set."""

import functools
import os
import sys

# Only features that a compiler can use. The rest vary with the kernel and the hypervisor.
_X86_PREFIXES = (
    *("abm", "adx", "aes", "amx", "apx", "avx", "bmi", "clflushopt", "clwb", "clzero", "cx16"),
    *("f16c", "fma", "gfni", "movbe", "movdir", "pclmul", "pni", "popcnt", "sha", "sse", "ssse"),
    *("vaes", "vpclmul", "xop"),
)


@functools.cache
def cpu_target() -> str:
    """The system, the architecture and the CPU's features, separated by spaces."""
    return " ".join([sys.platform, os.uname().machine, *sorted(_features())])


def _features() -> list[str]:
    if sys.platform == "linux":
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
            for line in lines:
                label, _, features = line.partition(":")
                if label.strip() == "flags":
                    return [name for name in features.split() if name.startswith(_X86_PREFIXES)]
                if label.strip() in ("Features", "isa", "features"):
                    return features.split()
    from numpy._core._multiarray_umath import __cpu_features__

    return [name.lower() for name, present in __cpu_features__.items() if present]
