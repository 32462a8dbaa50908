//! The disassembly of one function.

use iced_x86::{Decoder, DecoderOptions, Formatter, Instruction, IntelFormatter};
use rayon::prelude::*;

use crate::body::Body;
use crate::bounds::Extent;
use crate::classify::{self, Width};
use crate::elf::Region;
use crate::function::Function;
use crate::names::demangle;
use crate::program::Program;
use crate::query::Query;
use crate::trace::Hole;

#[derive(Clone, Debug, Default)]
pub struct Line {
    pub address: u64,
    pub encoding: Vec<u8>,
    pub text: String,
    /// The function that it calls or jumps to.
    pub target: Option<String>,
    pub width: Width,
    pub heavy: bool,
    pub loop_depth: u32,
}

#[derive(Debug)]
pub struct Listing {
    pub function: Function,
    pub lines: Vec<Line>,
    /// The addresses of the first and last instruction of each loop.
    pub loops: Vec<(u64, u64)>,
}

pub(crate) fn listings(program: &Program, query: &Query) -> Vec<Listing> {
    query
        .functions(program)
        .map(|function| listing(program, function))
        .collect()
}

fn listing(program: &Program, function: &Extent) -> Listing {
    let region = program.region_of(function);
    let body = Body::new(program, function);
    let mut formatter = formatter();
    let mut lines: Vec<_> = (body.instructions.iter())
        .map(|instruction| instruction_line(&body, region, instruction, &mut formatter))
        .collect();
    let mut loops = Vec::new();
    for found in body.loops() {
        let blocks = found.blocks.iter().map(|&block| &body.blocks[block]);
        let members: Vec<_> = blocks
            .flat_map(|block| block.instructions.clone())
            .collect();
        members.iter().for_each(|&line| lines[line].loop_depth += 1);
        loops.push((
            lines[members[0]].address,
            lines[members[members.len() - 1]].address,
        ));
    }
    for hole in program.holes(function) {
        lines.extend(hole_lines(region, hole));
    }
    lines.sort_by_key(|line| line.address);
    Listing {
        function: Function::new(program, function),
        lines,
        loops,
    }
}

fn formatter() -> IntelFormatter {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_rip_relative_addresses(true);
    options.set_space_after_operand_separator(true);
    formatter
}

fn stored<'a>(region: &Region<'a>, start: u64, end: u64) -> &'a [u8] {
    &region.stored[(start - region.address) as usize..(end - region.address) as usize]
}

fn instruction_line(
    body: &Body,
    region: &Region,
    instruction: &Instruction,
    formatter: &mut IntelFormatter,
) -> Line {
    // Show a relocatable file as it is stored, without the addresses made up for it.
    let address = instruction.ip() - region.bias;
    let encoding = stored(region, instruction.ip(), instruction.next_ip());
    let mut text = String::new();
    let shown = Decoder::with_ip(64, encoding, address, DecoderOptions::NONE).decode();
    formatter.format(&shown, &mut text);
    let width = classify::width(instruction);
    Line {
        address,
        encoding: encoding.to_vec(),
        text,
        target: (body.callee(instruction).and_then(|callee| callee.symbol)).map(demangle),
        width,
        heavy: width != Width::Scalar && classify::is_heavy_operation(instruction),
        loop_depth: 0,
    }
}

fn hole_lines(region: &Region, hole: &Hole) -> impl Iterator<Item = Line> {
    let rows = stored(region, hole.extent.start, hole.extent.end).chunks(8);
    let addresses = (hole.extent.start - region.bias..).step_by(8);
    rows.zip(addresses).map(|(bytes, address)| Line {
        address,
        encoding: bytes.to_vec(),
        text: if hole.is_data { "(data)" } else { "(bad)" }.into(),
        ..Line::default()
    })
}
