"""From a lowered plan to machine code. This is the compiler's only user of LLVM."""
