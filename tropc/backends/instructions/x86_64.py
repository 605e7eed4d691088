"""x86-64, up to AVX-512."""

import capstone

from tropc.backends.instructions.architecture import Architecture, any_of, capstone_decoder

_CONDITION = "(n?[abglcz]e?|n?[eops])"
_HARMLESS = rf"""
    prefetcht[012] lock\sxadd
    add adc sub sbb inc dec neg not and andn or xor cmp test lea bt bzhi xchg shl shr sar rol ror shlx shrx
    sarx rorx push pop call ret jmp nop int3 cpuid xgetbv vzeroupper cdqe j{_CONDITION}
    set{_CONDITION} cmov{_CONDITION} mov movabs movzx movsx movsxd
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

X86_64 = Architecture(
    capstone_decoder(capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    any_of(_HARMLESS),
    any_of("mul div fn?m(add|sub) madd ^v?p?dp sqrt rcp scale"),
    any_of("call j[a-z]+"),
)
