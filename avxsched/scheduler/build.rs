//! Compiles the BPF program, and generates the skeleton: its maps and variables as Rust types.

use std::env;

// libbpf's BPF_PROG gives every entry point a context parameter, which few of them use.
const FLAGS: &str =
    "-mcpu=v3 -Wall -Wextra -Werror -Wno-unused-parameter --system-header-prefix=bpf/";

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-changed=../runtime/channel.h");
    println!("cargo::rerun-if-env-changed=CLANG");
    let built = libbpf_cargo::SkeletonBuilder::new()
        .source("bpf/scheduler.bpf.c")
        .clang(env::var("CLANG").unwrap_or("clang".into()))
        .clang_args(FLAGS.split(' '))
        .reference_obj(true)
        .build_and_generate(env::var("OUT_DIR").expect("cargo sets OUT_DIR") + "/skeleton.rs");
    if let Err(error) = built {
        eprintln!("{error:#}\nThe scheduler needs clang 14 or later; CLANG names another one.");
        std::process::exit(1);
    }
}
