"""From an IR graph to loop nests, threads and buffers. Nothing here depends on LLVM."""
