"""WebAssembly 2.0, with SIMD. No package on PyPI decodes it, so this does."""

import re
from collections.abc import Iterator

from tropc.backends.instructions.architecture import Architecture, any_of
from tropc.backends.wasm_module import Reader, function_address

# A hexadecimal opcode and a colon start a run of consecutive ones. `-` skips one. A word that starts with a
# dot keeps the type of the word before it.
_PLAIN = """
    00: unreachable nop block loop if else
    0b: end br br_if br_table return call call_indirect
    1a: drop select
    20: local.get .set .tee global.get .set
    28: i32.load i64.load f32.load f64.load i32.load8_s .load8_u .load16_s .load16_u i64.load8_s .load8_u
        .load16_s .load16_u .load32_s .load32_u i32.store i64.store f32.store f64.store i32.store8 .store16
        i64.store8 .store16 .store32 memory.size .grow i32.const i64.const f32.const f64.const i32.eqz .eq .ne
        .lt_s .lt_u .gt_s .gt_u .le_s .le_u .ge_s .ge_u i64.eqz .eq .ne .lt_s .lt_u .gt_s .gt_u .le_s .le_u
        .ge_s .ge_u f32.eq .ne .lt .gt .le .ge f64.eq .ne .lt .gt .le .ge i32.clz .ctz .popcnt .add .sub .mul
        .div_s .div_u .rem_s .rem_u .and .or .xor .shl .shr_s .shr_u .rotl .rotr i64.clz .ctz .popcnt .add
        .sub .mul .div_s .div_u .rem_s .rem_u .and .or .xor .shl .shr_s .shr_u .rotl .rotr f32.abs .neg .ceil
        .floor .trunc .nearest .sqrt .add .sub .mul .div .min .max .copysign f64.abs .neg .ceil .floor .trunc
        .nearest .sqrt .add .sub .mul .div .min .max .copysign i32.wrap_i64 .trunc_f32_s .trunc_f32_u
        .trunc_f64_s .trunc_f64_u i64.extend_i32_s .extend_i32_u .trunc_f32_s .trunc_f32_u .trunc_f64_s
        .trunc_f64_u f32.convert_i32_s .convert_i32_u .convert_i64_s .convert_i64_u .demote_f64
        f64.convert_i32_s .convert_i32_u .convert_i64_s .convert_i64_u .promote_f32 i32.reinterpret_f32
        i64.reinterpret_f64 f32.reinterpret_i32 f64.reinterpret_i64 i32.extend8_s .extend16_s i64.extend8_s
        .extend16_s .extend32_s
"""
_MISCELLANEOUS = """
    00: i32.trunc_sat_f32_s .trunc_sat_f32_u .trunc_sat_f64_s .trunc_sat_f64_u i64.trunc_sat_f32_s
        .trunc_sat_f32_u .trunc_sat_f64_s .trunc_sat_f64_u - - memory.copy .fill
"""
_VECTOR = """
    00: v128.load .load8x8_s .load8x8_u .load16x4_s .load16x4_u .load32x2_s .load32x2_u .load8_splat
        .load16_splat .load32_splat .load64_splat .store .const i8x16.shuffle .swizzle .splat
    10: i16x8.splat i32x4.splat i64x2.splat f32x4.splat f64x2.splat i8x16.extract_lane_s .extract_lane_u
        .replace_lane i16x8.extract_lane_s .extract_lane_u .replace_lane i32x4.extract_lane .replace_lane
        i64x2.extract_lane .replace_lane f32x4.extract_lane .replace_lane f64x2.extract_lane .replace_lane
    23: i8x16.eq .ne .lt_s .lt_u .gt_s .gt_u .le_s .le_u .ge_s .ge_u i16x8.eq .ne .lt_s .lt_u .gt_s .gt_u
        .le_s .le_u .ge_s .ge_u i32x4.eq .ne .lt_s .lt_u .gt_s .gt_u .le_s .le_u .ge_s .ge_u f32x4.eq .ne .lt
        .gt .le .ge f64x2.eq .ne .lt .gt .le .ge
    4d: v128.not .and .andnot .or .xor .bitselect .any_true .load8_lane .load16_lane .load32_lane .load64_lane
        .store8_lane .store16_lane .store32_lane .store64_lane .load32_zero .load64_zero
        f32x4.demote_f64x2_zero f64x2.promote_low_f32x4
    60: i8x16.abs .neg .popcnt .all_true .bitmask .narrow_i16x8_s .narrow_i16x8_u f32x4.ceil .floor .trunc
        .nearest i8x16.shl .shr_s .shr_u .add .add_sat_s .add_sat_u .sub .sub_sat_s .sub_sat_u f64x2.ceil
        .floor i8x16.min_s .min_u .max_s .max_u f64x2.trunc i8x16.avgr_u i16x8.extadd_pairwise_i8x16_s
        .extadd_pairwise_i8x16_u i32x4.extadd_pairwise_i16x8_s .extadd_pairwise_i16x8_u
    80: i16x8.abs .neg .q15mulr_sat_s .all_true .bitmask .narrow_i32x4_s .narrow_i32x4_u .extend_low_i8x16_s
        .extend_high_i8x16_s .extend_low_i8x16_u .extend_high_i8x16_u .shl .shr_s .shr_u .add .add_sat_s
        .add_sat_u .sub .sub_sat_s .sub_sat_u f64x2.nearest i16x8.mul .min_s .min_u .max_s .max_u - .avgr_u
        .extmul_low_i8x16_s .extmul_high_i8x16_s .extmul_low_i8x16_u .extmul_high_i8x16_u
    a0: i32x4.abs .neg - .all_true .bitmask - - .extend_low_i16x8_s .extend_high_i16x8_s .extend_low_i16x8_u
        .extend_high_i16x8_u .shl .shr_s .shr_u .add - - .sub - - - .mul .min_s .min_u .max_s .max_u
        .dot_i16x8_s - .extmul_low_i16x8_s .extmul_high_i16x8_s .extmul_low_i16x8_u .extmul_high_i16x8_u
    c0: i64x2.abs .neg - .all_true .bitmask - - .extend_low_i32x4_s .extend_high_i32x4_s .extend_low_i32x4_u
        .extend_high_i32x4_u .shl .shr_s .shr_u .add - - .sub - - - .mul .eq .ne .lt_s .gt_s .le_s .ge_s
        .extmul_low_i32x4_s .extmul_high_i32x4_s .extmul_low_i32x4_u .extmul_high_i32x4_u
    e0: f32x4.abs .neg - .sqrt .add .sub .mul .div .min .max .pmin .pmax f64x2.abs .neg - .sqrt .add .sub .mul
        .div .min .max .pmin .pmax
    f8: i32x4.trunc_sat_f32x4_s .trunc_sat_f32x4_u f32x4.convert_i32x4_s .convert_i32x4_u
        i32x4.trunc_sat_f64x2_s_zero .trunc_sat_f64x2_u_zero f64x2.convert_low_i32x4_s .convert_low_i32x4_u
"""
# The first that matches a mnemonic gives the count of LEB128 numbers after it, and then that of plain bytes.
_IMMEDIATES = {
    r".*\.(load|store)\d+_lane": (2, 1),
    r".*\.(load|store).*|call_indirect|memory\.copy": (2, 0),
    r"block|loop|if|br|br_if|call|(local|global|memory)\..*|i(32|64)\.const": (1, 0),
    r".*_lane(_[su])?": (0, 1),
    r"f32\.const": (0, 4),
    r"f64\.const": (0, 8),
    r"v128\.const|i8x16\.shuffle": (0, 16),
    r".*": (0, 0),
}
_MULTIPLYING = "mul div rem dot sqrt"
_SINGLE_MEMORY_ALIGNMENTS = range(5)  # any other announces a further immediate


def _opcodes(text: str) -> dict[int, tuple[str, int, int]]:
    table, opcode, kind = {}, 0, ""
    for word in text.split():
        if word.endswith(":"):
            opcode = int(word[:-1], 16)
            continue
        if word != "-":
            mnemonic = kind + word if word.startswith(".") else word
            kind = mnemonic.partition(".")[0]
            numbers, fixed = next(
                sizes for form, sizes in _IMMEDIATES.items() if re.fullmatch(form, mnemonic)
            )
            table[opcode] = mnemonic, numbers, fixed
        opcode += 1
    return table


_UNPREFIXED, _PREFIXED = _opcodes(_PLAIN), {0xFC: _opcodes(_MISCELLANEOUS), 0xFD: _opcodes(_VECTOR)}
MNEMONICS = [entry[0] for table in (_UNPREFIXED, *_PREFIXED.values()) for entry in table.values()]


def _instruction(reader: Reader) -> tuple[str, str]:
    opcode = reader.byte()
    mnemonic, count, fixed = (
        _PREFIXED[opcode][reader.number()] if opcode in _PREFIXED else _UNPREFIXED[opcode]
    )
    if mnemonic == "br_table":
        count = reader.number() + 1
    numbers = [reader.number() for _ in range(count)]
    reader.take(fixed)
    if (".load" in mnemonic or ".store" in mnemonic) and numbers[0] not in _SINGLE_MEMORY_ALIGNMENTS:
        raise KeyError(numbers[0])
    return mnemonic, str(function_address(*numbers)) if mnemonic == "call" else ""


def _decode(code: bytes, _: int) -> Iterator[tuple[str, str]]:
    reader = Reader(code)
    try:
        while reader.remaining:
            yield _instruction(reader)
    except (KeyError, EOFError):  # where the next instruction starts is then unknown too
        yield ".byte", ""


_SUSPECT = any_of(f"{_MULTIPLYING} call_indirect")
WASM32 = Architecture(
    _decode,
    any_of(" ".join(re.escape(mnemonic) for mnemonic in MNEMONICS if not _SUSPECT.search(mnemonic))),
    any_of(_MULTIPLYING),
    any_of("call"),  # any other branch stays inside its function
)
