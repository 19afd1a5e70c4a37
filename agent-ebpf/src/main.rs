//! mcpward's kernel programs. Each hook tests the scope and then calls one function.

#![no_std]
#![no_main]

mod hold;
mod kernel;
mod launch_gate;
mod maps;
mod stdio_gate;
mod wait_gate;

use aya_ebpf::{macros::btf_tracepoint, programs::BtfTracePointContext};
use mcpward_common::arch::{Registers, Watched};

#[btf_tracepoint(function = "sched_process_exec")]
pub fn on_exec(context: BtfTracePointContext) -> u32 {
    if maps::in_scope() {
        launch_gate::exec(&context, context.arg(2));
    }
    0
}

#[btf_tracepoint(function = "sys_exit")]
pub fn on_syscall_exit(context: BtfTracePointContext) -> u32 {
    if maps::in_scope() {
        syscall_exit(&context);
    }
    0
}

#[inline(always)]
fn syscall_exit(context: &BtfTracePointContext) -> Option<()> {
    let address: *const Registers = context.arg(0);
    // SAFETY: the tracepoint's first argument is the current thread's `pt_regs`, and the verifier
    // checks each access against that type.
    let registers = unsafe { &*address };
    let result: i64 = context.arg(1);
    match registers.watched()? {
        call @ (Watched::Wait4 | Watched::Waitid) => wait_gate::waited(registers, call, result),
        call if result > 0 => stdio_gate::read(registers, call, result as u64),
        _ => None,
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach this loop.
    loop {}
}

// The kernel lends `bpf_probe_read_kernel` only to programs with a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
