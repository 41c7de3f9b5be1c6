//! What Visual C++'s start-up libraries give a Rust program or DLL. Linked only when they are not
//! there. The rest of the C runtime is in Windows' own `ucrtbase.dll`.

#![no_std]
#![allow(non_upper_case_globals)]

core::arch::global_asm!(
    // Rust's library asks Windows for the command line, so `main` needs no arguments.
    ".text",
    ".globl mainCRTStartup",
    ".seh_proc mainCRTStartup",
    "mainCRTStartup:",
    "    sub rsp, 40",
    ".seh_stackalloc 40",
    ".seh_endprologue",
    "    xor ecx, ecx",
    "    xor edx, edx",
    "    call main",
    "    mov ecx, eax",
    "    call ExitProcess",
    "    int3",
    ".seh_endproc",
    //
    ".globl _DllMainCRTStartup",
    "_DllMainCRTStartup:",
    "    mov eax, 1",
    "    ret",
    // `IMAGE_TLS_DIRECTORY64`. The linker sorts sections by name, which puts the thread-local data
    // and the callbacks between these labels.
    ".section .tls,\"dw\"",
    ".p2align 4",
    ".Ldata: .quad 0",
    ".section .tls$ZZZ,\"dw\"",
    ".Ldata_end: .quad 0",
    ".section .CRT$XLA,\"dr\"",
    ".p2align 3",
    ".Lcallbacks: .quad 0",
    ".section .CRT$XLZ,\"dr\"",
    ".p2align 3",
    ".quad 0",
    ".section .rdata,\"dr\"",
    ".p2align 3",
    ".globl _tls_used",
    "_tls_used: .quad .Ldata, .Ldata_end, _tls_index, .Lcallbacks + 8, 0",
);

#[unsafe(no_mangle)]
static mut _tls_index: u32 = 0;

#[unsafe(no_mangle)]
static _fltused: u32 = 0;

/// The vtable of C++'s `type_info`. The description of a panic points at it, and nothing reads it.
#[unsafe(export_name = "??_7type_info@@6B@")]
static TYPE_INFO: usize = 0;
