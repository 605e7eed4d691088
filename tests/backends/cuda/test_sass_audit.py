"""The audit of device code finds multiplies on data, and passes those that compute addresses."""

import shutil
from functools import cache

import pytest

from tests.models import parse
from tropc.backends.cuda import nvrtc, sass
from tropc.backends.cuda.audit import audit_images
from tropc.backends.cuda.flow import audit_steps
from tropc.backends.cuda.kernel_statistics import kernel_statistics
from tropc.backends.cuda.ptx_steps import ptx_steps
from tropc.backends.cuda.sass_steps import sass_steps
from tropc.backends.targets import CUDA
from tropc.cli import output
from tropc.errors import TropcError
from tropc.inspection import audit_bundle

IMAGES = ["sm_75", "sm_80", "sm_87", "sm_89", "sm_90", "sm_100", "sm_121", "compute_75", "compute_90"]
HELPERS = """
__constant__ int table[64];
__device__ __noinline__ int product(int a, int b) { return a * b; }
__device__ __noinline__ int outer(int a, int b) { return product(a, b) + 1; }
__device__ __noinline__ float larger_sum(float a, float b) { return fmaxf(a + b, a); }
"""
INDEX_UNDER_DATA = "PRMT R3, R5, 0x7610, R0; VIADD R3, R3, 0x200"
ROLLED = '_Pragma("unroll 1")'
MULTIPLYING = {
    "floats": "f[i] = f[i] * f[i + 1];",
    "float_by_literal": "f[i] = f[i] * 0.5f;",
    "float_by_index": "f[i] = f[i] * i;",
    "fused": "f[i] = f[i] * f[i + 1] + f[i + 2];",
    "doubles": "((double *)l)[i] *= 1.7;",
    "float_division": "f[i] = f[i] / f[i + 1];",
    "root": "f[i] = sqrtf(f[i]);",
    "exponential": "f[i] = expf(f[i]);",
    "integers": "w[i] = w[i] * w[i + 1];",
    "integer_by_literal": "w[i] = w[i] * 1001;",
    "integer_by_argument": "w[i] = w[i] * n;",
    "integer_by_chosen_literal": "w[i] = w[i] * tropc_fence32(n > 3 ? 4 : 77);",
    "integer_division": "w[i] = w[i] / w[i + 1];",
    "division_by_literal": "w[i] = w[i] / 7;",
    "as_divisor": "w[i] = n / w[i];",
    "bytes": "b[i] = b[i] * b[i + 1];",
    "longs": "l[i] = l[i] * l[i + 1];",
    "long_division": "l[i] = l[i] / l[i + 1];",
    "upper_half": "w[i] = (int)(tropc_fence64(l[i] + n) >> 32) * 77;",
    "last_of_four": "int4 v = ((int4 *)w)[i]; v.w *= 77; ((int4 *)l)[i] = v;",
    "converted": "w[i] = (int)((long long)f[i] >> 32) * 77;",
    "halves": 'asm("mul.f16 %0, %0, %0;" : "+h"(((short *)w)[i]));',
    "packed_halves": 'asm("fma.rn.f16x2 %0, %0, %0, %0;" : "+r"(w[i]));',
    "packed_bytes": 'asm("dp4a.s32.s32 %0, %0, %0, %0;" : "+r"(w[i]));',
    "next_iteration": f"int a = i, c = n; {ROLLED} for (int k = 0; k < n; ++k) "
    "{ b[k] = a * 77; a = c; c = w[k]; }",
    "one_branch": f"int a = i; if (n > 3) {{ {ROLLED} for (int k = 0; k < n; ++k) a ^= w[k]; }}"
    "w[i] = a * 77;",
    "guarded_load": "int a = i; if (i < n) a = w[i]; w[i] = a * 77;",
    "through_predicate": "w[i] = tropc_fence32(f[i] > 0 ? i : n) * n;",
    "shared": "__shared__ int s[64]; tropc_fetch4(s + i, w + i); tropc_wait_for_fetches(); __syncthreads();"
    "w[i] = s[i ^ 1] * 77;",
    "local": "int a[40]; for (int k = 0; k < 40; ++k) a[k] = w[k]; a[i] = 0; w[i] = a[n] * 77;",
    "constant": "w[i] = table[3] * i;",
    "shuffled": "w[i] = __shfl_xor_sync(~0u, w[i], 1) * 77;",
    "in_callee": "w[i] = outer(w[i], n);",
    "after_callee": "w[i] = __float_as_int(larger_sum(f[i], 1)) * 77;",
    "row_of_loaded_index": "f[i] = f[w[i] * 77];",
}
FREE = {
    "addresses": "f[i * 77 + n * i] = f[i / 7 * 5 + i % 13] + f[i / n];",
    "long_addresses": "f[(long long)i * n * 77] = f[(long long)i * 1001 / n];",
    "loaded_offset": "f[i] = f[w[i] + i / 7 * 77]; l[i] = l[w[i + 1]]; b[i] = b[l[i + 1]];",
    "guarded_offset": "if (i < n) f[i] = (unsigned)w[i] < 9 ? f[w[i]] : 0;",
    "wrapping_adds": "w[i] = w[i] + w[i + 1] - w[i + 2]; b[i] += b[i + 1]; l[i] = l[i + 1] - l[i] + w[n];",
    "shifts": "w[i] = w[i] * 16 + w[i + 1] * -4; l[i] = l[i] * 8 + (l[n] >> 3);",
    "conversions": "f[i] = floorf(f[i]) + rintf(f[n]) + w[i] + l[i] + b[i]; l[n] = f[i + 1]; w[n] = f[2];",
    "comparisons": "b[i] = l[i] < l[n] || f[i] != f[n]; l[i] = max(l[i + 1], l[n + 1]); w[i] = abs(w[i]);",
    "callee": "f[i * 77] = larger_sum(f[i], f[n]);",
    "cold_path": f"float a = f[i] + f[n]; if (a != a) {{ {ROLLED} for (int k = 0; k < n; ++k) "
    "a = tropc_maximum(a, f[k / 3 * 77 + i * 5]); } f[i * 9] = a;",
    "reused_registers": "for (int k = 0; k < 24; ++k) if ((i + k) % 7 < n) f[(i + k) / 7 * 77] += f[k * n];",
    "staged": f"""__shared__ float4 s[64]; float a = 0; {ROLLED} for (int k = 0; k < n; ++k) {{
        tropc_fetch16(s + i, f + i / 7 * 12 + k * 36); tropc_wait_for_fetches(); __syncthreads();
        float4 v = s[i % 13]; a = tropc_minimum(a, v.x + v.w); __syncthreads(); }} f[i] = a;""",
}


def kernel(name, body, bounds=""):
    return f"""extern "C" __global__ void {bounds} {name}(
        float *f, int *w, long long *l, signed char *b, int n) {{
        int i = blockIdx.x * 64 + threadIdx.x; {body} }}\n"""


@cache
def audited(image):
    source = HELPERS + "".join(kernel(f"k_{name}", body) for name, body in (MULTIPLYING | FREE).items())
    return audit_images({image: nvrtc.compile_image(source, image)})


@pytest.mark.parametrize("image", IMAGES)
def test_planted_multiplies_are_found(image):
    found = {name: audited(image).functions[f"k_{name}_{image}"] for name in MULTIPLYING}
    assert [name for name, function in found.items() if not function.multiplies] == []
    assert {name: function.unknown for name, function in found.items() if function.unknown} == {}


@pytest.mark.parametrize("image", IMAGES)
def test_addresses_adds_and_shifts_pass(image):
    audit, names = audited(image), [f"k_{name}_{image}" for name in FREE]
    assert [audit.explain(name) for name in names if not audit.is_multiplication_free(name)] == []


def audit_sass(text):
    lines = [line if line.endswith(":") else f"/*0000*/ {line} ;" for line in map(str.strip, text.split(";"))]
    (listing,) = sass.parse("\n".join([".section .text.k", *lines])).values()
    return audit_steps("k", sass_steps(listing))


@pytest.mark.parametrize(
    ("code", "multiplies"),
    [
        ("MOV R4, 0x4; IMAD.WIDE R2, R0, R4, R2", False),
        ("MOV R4, 0x6; IMAD.WIDE R2, R0, R4, R2", True),
        ("MOV R4, 0x4; @P0 MOV R4, 0x6; IMAD R2, R0, R4, RZ", True),
        ("MOV R4, 0x4; .L_x_0:; IMAD R2, R0, R4, RZ; IADD3 R4, R4, 0x1, RZ; @P0 BRA `(.L_x_0)", True),
        ("HFMA2.MMA R4, -RZ, RZ, 0, 2.384185791015625e-07; IMAD R2, R0, R4, RZ", False),
        ("HFMA2.MMA R4, -RZ, RZ, 0, 1.78813934326171875e-07; IMAD R2, R0, R4, RZ", True),
        ("HFMA2.MMA R2, R0, 1, 1, R5", False),
        ("HFMA2 R2, -RZ, RZ, R0", False),
        ("HFMA2 R2, R0, 1, 2, R5", True),
        ("HFMA2 R2, R0, R5, 1, 1", True),
        ("HFMA2 R2, R5, R0.H0_H0, R6", True),
        ("HFMA2.MMA R2, R5, 1, 1, R0; VHMNMX.NAN R3, R4, R5, R2, !PT; HMUL2 R3, R3, R6", True),
        ("IMAD R2, R4, R5, R0", False),
        ("IMAD R2, R4, R5, R0; IMAD R2, R2, R5, RZ", True),
        ("@P0 MOV R0, R5; @P0 IMAD R2, R0, 0x7, RZ", False),
        ("@P0 MOV R0, R5; @!P0 IMAD R2, R0, 0x7, RZ", True),
        ("@P0 MOV R0, R5; @!P0 MOV R0, R6; IMAD R2, R0, 0x7, RZ", False),
        ("@P0 MOV R0, R5; ISETP.GT.AND P0, PT, R5, RZ, PT; @P0 IMAD R2, R0, 0x7, RZ", True),
        ("@P0 MOV R0, R5; @P1 LDS R0, [R5]; @P0 IMAD R2, R0, 0x7, RZ", True),
        ("ISETP.GT.AND P0, PT, R0, RZ, PT; @P0 MOV R5, 0x3; IMAD R2, R5, R6, RZ", True),
        ("ISETP.GT.AND P1, PT, R0, RZ, PT; P2R R5, PR, RZ, 0x2; IMAD R2, R5, R6, RZ", True),
        ("ISETP.GT.AND P1, PT, R0, RZ, PT; P2R R5, PR, RZ, 0x1; IMAD R2, R5, R6, RZ", False),
        ("R2UR UR4, R0; UIMAD UR5, UR4, 0x7, URZ", True),
        ('STL [R1+0x4], R5; STL [R1], R0; LDL R2, [R1+0x4] (*"SpillRefill"*); IMAD R2, R2, 0x7, RZ', False),
        ("STL [R1+0x4], R0; LDL.64 R2, [R1]; IMAD R2, R3, 0x7, RZ", True),
        ("STL [R1+0x4], R5; STL [R6], R0; LDL R2, [R1+0x4]; IMAD R2, R2, 0x7, RZ", True),
        ("@P0 MOV R0, R5; @P1 IMAD R2, R0, 0x7, RZ; @P2 LDS R2, [R2]; STS [R5], R2", False),
        ("@P0 MOV R0, R5; @P1 IMAD R2, R0, 0x7, RZ; @P2 LDS R3, [R2]; STS [R5], R2", True),
        ("PRMT R3, R0, 0x5410, R5; IDP.2A.LO.U16.U8 R2, R3, R6, RZ; @P0 EXIT; STS [R2], R0", False),
        ("PRMT R3, R0, 0x5410, R5; IDP.2A.LO.U16.U8 R2, R3, R6, RZ; @P0 EXIT; STS [R2], R2", True),
        (f"{INDEX_UNDER_DATA}; LOP3.LUT R2, R3, 0xffff, RZ, 0xc0, !PT; IMAD R2, R2, 0x7, RZ", False),
        (f"{INDEX_UNDER_DATA}; LOP3.LUT R2, R3, 0x1ffff, RZ, 0xc0, !PT; IMAD R2, R2, 0x7, RZ", True),
        (f"{INDEX_UNDER_DATA}; PRMT R2, R3, 0x9910, RZ; IMAD R2, R2, 0x7, RZ", False),
        (f"{INDEX_UNDER_DATA}; PRMT R2, RZ, 0x0060, R3; IMAD R2, R2, 0x7, RZ", True),
        (f"{INDEX_UNDER_DATA}; SHF.R.U32.HI R2, RZ, 0x10, R3; IMAD R2, R2, 0x7, RZ", True),
        ("PRMT R3, R0, 0x7610, R5; SHF.R.U32.HI R2, RZ, 0x10, R3; IMAD R2, R2, 0x7, RZ", False),
        ("PRMT R3, R0, 0x7610, R5; VIADD R3, R3, 0x9; PRMT R2, R3, 0x7732, RZ; IMAD R2, R2, 0x7, RZ", True),
        ("EXIT; IMAD R2, R4, R5, RZ", True),
    ],
)
def test_data_is_followed_through_registers_guards_and_spills(code, multiplies):
    found = audit_sass(f"LDG.E R0, [R8.64]; {code}; EXIT")
    assert (bool(found.multiplies), found.unknown) == (multiplies, {})


@pytest.mark.parametrize("code", ["FROB R0, R1", "CALL.ABS.NOINC R2", "BRA `(.L_x_9)", "BRX R4 -0x10"])
def test_what_cannot_be_followed_is_unknown(code):
    assert audit_sass(f"{code}; EXIT").unknown.total() == 1


@pytest.mark.parametrize("code", ["frob.b32 %r1, %r2", "call.uni elsewhere, ()", "bra nowhere"])
def test_unknown_ptx_fails(code):
    assert audit_steps("k", ptx_steps(f".entry k() {{ {code}; ret; }}")["k"]).unknown.total() == 1


def test_a_damaged_image_is_refused():
    with pytest.raises(TropcError, match="nvdisasm cannot read"):
        audit_images({"sm_90": nvrtc.compile_image(kernel("k", "f[i] = 0;"), "sm_90")[:300]})


@pytest.mark.parametrize("image", ["sm_87", "sm_90", "sm_100"])
def test_statistics_find_the_hot_loop_and_spills(image):
    body = f"""float a[48]; for (int j = 0; j < 48; ++j) a[j] = f[i + j];
        {ROLLED} for (int k = 0; k < n; ++k) {{
            float x = f[k + i]; for (int j = 0; j < 48; ++j) a[j] = fmaxf(a[j], x + (j + 1)); }}
        if (a[0] != a[0]) {{ {ROLLED} for (int k = 0; k < n; ++k) a[0] = fmaxf(a[0], f[k] + f[k / 7]); }}
        for (int j = 0; j < 48; ++j) f[i + j * 64] = a[j] + n + i + (n + i);"""
    source = kernel("roomy", body) + kernel("cramped", body, "__launch_bounds__(512, 3)")
    found = kernel_statistics(nvrtc.compile_image(source, image))
    roomy, cramped = found["roomy"], found["cramped"]
    assert (roomy.hot_loop["FADD"], roomy.hot_loop["FMNMX"]) == (48, 48)
    assert 0.85 < roomy.tropical_share < 1
    assert cramped.registers <= 40 and roomy.registers > 48
    assert cramped.stack_bytes and cramped.local_accesses and not roomy.spills


def test_a_bundle_is_audited_as_its_library_is_now(build):
    text = "m (float[N,40] x) => (float[N,40] y) {{ z = Neg (x)  y = {} (x, z) }}"
    bundle, multiplying = (build(parse(text.format(op)), "cuda") for op in ("Max", "Mul"))
    report = audit_bundle(bundle)
    assert report["passed"] and report["multiplication_free"]
    assert {kernel["name"] for kernel in report["kernels"]} == {f"net_kernel0_{each}" for each in CUDA.images}
    assert "no kernel multiplies or divides data" in str(list(output.audited(report))[-1])
    assert "only ordinary layers" in str(list(output.audited(audit_bundle(multiplying)))[-1])

    shutil.copy(multiplying / "libnet.so", bundle)
    report = audit_bundle(bundle)
    assert not report["unchanged"] and len(report["failures"]) == len(CUDA.images)
    shutil.copy(build(parse(text.format("Max")), "x86") / "libnet.so", bundle)
    with pytest.raises(TropcError, match="holds no device code"):
        audit_bundle(bundle)
