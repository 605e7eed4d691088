"""Which machine instructions are known not to multiply.

These are allow-lists: an instruction that is not on one, or that cannot be decoded, fails the audit.
"""

import re
from dataclasses import dataclass

import capstone


@dataclass(frozen=True)
class Architecture:
    decoder: tuple[int, int]
    harmless: re.Pattern[str]
    # Only labels what is not harmless, to tell a multiply from an instruction that nobody has classified.
    multiplying: re.Pattern[str]
    branch: re.Pattern[str]


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


_X86_CONDITION = "(n?[abglcz]e?|n?[eops])"
_X86_HARMLESS = f"""
    prefetcht[012]
    add adc sub sbb inc dec neg not and andn or xor cmp test lea bt bzhi xchg shl shr sar rol ror shlx shrx
    sarx rorx push pop call ret jmp nop int3 cpuid xgetbv vzeroupper cdqe j{_X86_CONDITION}
    set{_X86_CONDITION} cmov{_X86_CONDITION} mov movabs movzx movsx movsxd
    k(mov|and|andn|or|xor|xnor|not|ortest|test|shiftl|shiftr)[bwdq] kunpck(bw|wd|dq)
    v?mov([dq]|s[sd]|[au]p[sd]|[hl]p[sd]|hlps|lhps|dq[au](8|16|32|64)?|ddup|s[hl]dup|mskp[sd])
    v?(add|sub|min|max)[ps]s v?(and|andn|or|xor)p[sd] v?cmp(n?(eq|lt|le|gt|ge)|(un)?ord)(_[a-z]+)?[ps]s
    v?u?comiss v?blendv?p[sd] vblendmp[sd] v?pblend(w|d|vb|m[bwdq]) v?shufp[sd] v?unpck[hl]p[sd]
    v?(insert|extract)ps v(insert|extract|shuf|broadcast)[fi](128|32x[248]|64x[24]) vbroadcasts[sd]
    vpbroadcast[bwdq] valign[dq] vperm(p[sd]|[wdq]|ilp[sd]|2[fi]128|[it]2(p[sd]|[wdq]))
    v(compress|expand)p[sd] vp(compress|expand)[dq] v?p(and|andn|or|xor)[dq]? vpternlog[dq]
    v?p(add|sub)[bwdq] v?p(min|max)[su][bwdq] v?ptest v?pmovmskb vtestp[sd] vptestn?m[bwdq]
    v?pcmp(n?(eq|lt|le|gt|ge))?u?[bwdq] v?pshuf(b|d|[hl]w) v?punpck[hl](bw|wd|dq|qdq) v?palignr
    v?ps(ll|rl|ra)v?(w|d|q|dq) v?p(insr|extr)[bwdq] v?pmov[sz]x[bwd][wdq]
    vpmov([qdw][dwb]|m2[bwdq]|[bwdq]2m) v?pack[su]s(wb|dw) vp?(gather|scatter)[dq](p[sd]|[dq])
    vp?maskmov(p[sd]|[dq]) v?lddqu v?h(add|sub)ps v?addsubps v?pabs[bwdq] vfpclass[ps]s vrange[ps]s
    vpbroadcastm(b2q|w2d) vpro[lr]v?[dq] v?phminposuw kadd[bwdq] vzeroall bextr blsi blsr bswap bt[crs] cdq
    cqo cwde sh[lr]d lzcnt tzcnt popcnt movbe v?cvtt?(u?[dq]q|u?si|[ps][sd])2(u?[dq]q|u?si|[ps][sd])
    v?(add|sub|min|max)[ps]d vperm(b|[it]2b) v?psign[bwd] v?p(add|sub)u?s[bw] vpmovu?s[qdw][dwb]
    v?round[ps]s v?psadbw v?comiss v?ph(add|sub)[wd] v?pavg[bw]
"""
_ARM_HARMLESS = r"""
    adds? subs? negs? ands? orr orn eor bic mvn not cmp cmn tst ccmp ccmn csel cset csetm cs?inc cs?inv
    cs?neg mov mov[ikz] movn mvni fmov [us]mov dup ins adrp? ls[lr] asr [us]bfx [us]bfiz bfi bfxil
    [us]xt[bhw] extr b bl b\.[a-z][a-z] cbn?z tbn?z ret nop udf
    ldpsw prfu?m (ld|st)(r|ur|p|np|[1-4]) ld[1-4]r
    ldu?rs?[bhw] stu?r[bh] fadd fsub fneg fabs fabd fmax fmin fcm(eq|ge|gt|le|lt) fcmp fccmp fcsel
    [us](max|min)[vp]? cm(eq|ge|gt|hi|hs|le|lt|tst) bsl bit bif zip[12] uzp[12] trn[12] ext rev64 tbl xtn2?
    [us]?shll2? shl [us]shr abs add[pv] faddp f(max|min)[pv] fac(ge|gt) eon bics ror rev(16|32)? s[lr]i
    shrn2? [us]xtl2? tbx [us]?bfm fcvt(z[su]|[ln]2?)? [us]cvtf frint[mnpz] f(max|min)nm [us](add|sub)[lw]2?
    [us]add[l][pv] [us]q(add|sub|xtu?n2?) [us]abd [us]r?sra [us]r?shl [us]rshr rshrn2?
    r?(add|sub)hn2? [us]r?hadd sqr?shru?n2? [us]adalp
"""

ARCHITECTURES = {
    "x86_64": Architecture(
        (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
        _any_of(_X86_HARMLESS),
        _any_of("mul div fn?m(add|sub) madd ^v?p?dp sqrt rcp scale"),
        _any_of("call j[a-z]+"),
    ),
    "aarch64": Architecture(
        (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
        _any_of(_ARM_HARMLESS),
        _any_of("mul div madd msub mneg ml[as] dot sqrt recp"),
        _any_of(r"b bl b\.[a-z]+ cbn?z tbn?z"),
    ),
}
