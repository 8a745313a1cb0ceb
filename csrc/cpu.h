/* Detection of the ISAs that the processor and the operating system support.
 *
 * Uses CPUID directly: __builtin_cpu_supports needs a runtime library that MSVC's linker lacks. */
#ifdef __x86_64__
enum { CPUID_EAX, CPUID_EBX, CPUID_ECX, CPUID_EDX };

static unsigned read_cpuid(unsigned leaf, int register_index) {
    unsigned r[4];
    __asm__ volatile("cpuid" : "=a"(r[0]), "=b"(r[1]), "=c"(r[2]), "=d"(r[3]) : "a"(leaf), "c"(0));
    return r[register_index];
}

static int cpu_has(unsigned leaf, int register_index, unsigned bits) {
    return read_cpuid(0, CPUID_EAX) >= leaf && (read_cpuid(leaf, register_index) & bits) == bits;
}

/* Whether the OS saves the register state in `state_mask` (XCR0) on a context switch. */
static int os_saves_registers(unsigned state_mask) {
    unsigned low, high;
    if (!cpu_has(1, CPUID_ECX, 1u << 27 /* OSXSAVE */)) return 0;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & state_mask) == state_mask;
}

static int cpu_has_avx2(void) {
    return os_saves_registers(0x06) && cpu_has(1, CPUID_ECX, 1u << 12 /* FMA */ | 1u << 28 /* AVX */)
        && cpu_has(7, CPUID_EBX, 1u << 5 /* AVX2 */ | 1u << 8 /* BMI2 */);
}

static int cpu_has_avx512(void) {
    return cpu_has_avx2() && os_saves_registers(0xe6) && cpu_has(7, CPUID_ECX, 1u << 11 /* VNNI */)
        && cpu_has(7, CPUID_EBX, 1u << 16 /* F */ | 1u << 17 /* DQ */ | 1u << 30 /* BW */ | 1u << 31 /* VL */);
}
#else
static int cpu_has_avx2(void) { return 0; }
static int cpu_has_avx512(void) { return 0; }
#endif
