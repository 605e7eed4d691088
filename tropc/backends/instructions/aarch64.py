"""64-bit ARM, with NEON."""

import capstone

from tropc.backends.instructions.architecture import Architecture, any_of, capstone_decoder

_HARMLESS = r"""
    adds? subs? negs? ands? orr orn eor bic mvn not cmp cmn tst ccmp ccmn csel cset csetm cs?inc cs?inv
    cs?neg mov mov[ikz] movn mvni fmov [us]mov dup ins adrp? ls[lr] asr [us]bfx [us]bfiz bfi bfxil
    [us]xt[bhw] extr b bl b\.[a-z][a-z] cbn?z tbn?z ret nop udf
    ldxr stxr ldadd ldpsw prfu?m (ld|st)(r|ur|p|np|[1-4]) ld[1-4]r
    ldu?rs?[bhw] stu?r[bh] fadd fsub fneg fabs fabd fmax fmin fcm(eq|ge|gt|le|lt) fcmp fccmp fcsel
    [us](max|min)[vp]? cm(eq|ge|gt|hi|hs|le|lt|tst) bsl bit bif zip[12] uzp[12] trn[12] ext rev64 tbl xtn2?
    [us]?shll2? shl [us]shr abs add[pv] faddp f(max|min)[pv] fac(ge|gt) eon bics ror rev(16|32)? s[lr]i
    shrn2? [us]xtl2? tbx [us]?bfm fcvt(z[su]|[ln]2?)? [us]cvtf frint[mnpz] f(max|min)nm [us](add|sub)[lw]2?
    [us]add[l][pv] [us]q(add|sub|xtu?n2?) [us]abd [us]r?sra [us]r?shl [us]rshr rshrn2?
    r?(add|sub)hn2? [us]r?hadd sqr?shru?n2? [us]adalp
"""

AARCH64 = Architecture(
    capstone_decoder(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
    any_of(_HARMLESS),
    any_of("mul div madd msub mneg ml[as] dot sqrt recp"),
    any_of(r"b bl b\.[a-z]+ cbn?z tbn?z"),
)
