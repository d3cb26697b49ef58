"""Asks an x86-64 CPU for its features. Under an emulator, /proc/cpuinfo describes the host."""

_CPUID = bytes.fromhex(
    "53 4989d0"  # push rbx; mov r8, rdx
    "89f8 89f1 0fa2"  # mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx at r8
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x8000_0000
_OSXSAVE = 1 << 27

# By leaf, subleaf and register: each feature's bit, under the name that Linux gives it.
_BITS = {
    (1, 0, _ECX): "0:pni 9:ssse3 12:fma 13:cx16 19:sse4_1 20:sse4_2 22:movbe 23:popcnt 28:avx "
    "29:f16c",
    (7, 0, _EBX): "3:bmi1 5:avx2 8:bmi2 16:avx512f 17:avx512dq 21:avx512ifma 28:avx512cd "
    "30:avx512bw 31:avx512vl",
    (7, 0, _ECX): "1:avx512vbmi 6:avx512_vbmi2 8:gfni 11:avx512_vnni 12:avx512_bitalg "
    "14:avx512_vpopcntdq",
    (7, 0, _EDX): "22:amx_bf16 23:avx512_fp16 24:amx_tile 25:amx_int8",
    (7, 1, _EAX): "4:avx_vnni 5:avx512_bf16 21:amx_fp16 23:avx_ifma",
    (7, 1, _EDX): "4:avx_vnni_int8 5:avx_ne_convert 10:avx_vnni_int16 19:avx10 21:apx",
    (_EXTENDED + 1, 0, _ECX): "0:lahf_lm 5:abm 6:sse4a 11:xop 16:fma4 21:tbm",
}
# A feature is usable only if the system saves its registers, which XCR0's bits say.
_REGISTERS = {
    ("avx", "fma", "f16c", "xop"): 0x6,
    ("avx512", "avx10"): 0xE0,
    ("amx",): 0x6_0000,
    ("apx",): 0x8_0000,
}

KNOWN = frozenset(item.partition(":")[2] for bits in _BITS.values() for item in bits.split())
"""What a compiler uses unasked. The rest, such as clzero, sha_ni and movdiri, change no code."""


def read_features() -> frozenset[str]:
    """Raises OSError if the system forbids executable memory."""
    import ctypes
    import mmap

    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, access) as page:
        page.write(_CPUID + _XGETBV)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        word = ctypes.c_uint32
        instruction = ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(address)

        def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
            registers = (word * 4)()
            instruction(leaf, subleaf, registers)
            return list(registers)

        found = set()
        for (leaf, subleaf, register), bits in _BITS.items():
            # Past its last leaf, a CPU answers with another leaf's values.
            if leaf <= cpuid(leaf & _EXTENDED)[_EAX]:
                value = cpuid(leaf, subleaf)[register]
                pairs = (item.split(":") for item in bits.split())
                found |= {name for bit, name in pairs if value >> int(bit) & 1}
        saved = ctypes.CFUNCTYPE(word)(address + len(_CPUID))() if cpuid(1)[_ECX] & _OSXSAVE else 0
    for prefixes, needed in _REGISTERS.items():
        if saved & needed != needed:
            found = {name for name in found if not name.startswith(prefixes)}
    return frozenset(found)
