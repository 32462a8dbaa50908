//! The disassembly of one function.

use iced_x86::{Decoder, DecoderOptions, Formatter, Instruction, IntelFormatter};
use rayon::prelude::*;

use super::binary::Binary;
use crate::decode::{self, Width};
use crate::error::Result;
use crate::flow::Graph;
use crate::formats::Extent;
use crate::function::{Function, Selector};
use crate::names::demangle;
use crate::recover::{Hole, Program};

#[derive(Clone, Debug, Default)]
pub struct Line {
    pub address: u64,
    pub encoding: Vec<u8>,
    pub text: String,
    /// The function that it calls or jumps to.
    pub target: Option<String>,
    pub width: Width,
    pub heavy: bool,
    pub features: Vec<&'static str>,
    pub loop_depth: u32,
}

#[derive(Debug)]
pub struct Listing {
    pub function: Function,
    pub lines: Vec<Line>,
    /// The addresses of the first and last instruction of each loop.
    pub loops: Vec<(u64, u64)>,
}

impl Binary {
    pub fn listings(&self, selector: &Selector) -> Result<Vec<Listing>> {
        let (listings, _) = self.each_program(|program| -> Vec<_> {
            let functions = selector.functions(program).into_par_iter();
            functions.map(|found| listing(program, found)).collect()
        })?;
        Ok(listings.into_iter().flatten().collect())
    }
}

fn listing(program: &Program, function: &Extent) -> Listing {
    let region = program.region_of(function);
    let graph = Graph::new(program, function);
    let mut formatter = formatter();
    let line = |instruction| instruction_line(&graph, instruction, &mut formatter);
    let mut lines: Vec<_> = graph.instructions.iter().map(line).collect();
    let mut loops = Vec::new();
    for found in graph.loops() {
        let members = |&block: &usize| graph.blocks[block].instructions.clone();
        let members: Vec<_> = found.iter().flat_map(members).collect();
        members.iter().for_each(|&line| lines[line].loop_depth += 1);
        let (first, last) = (members[0], members[members.len() - 1]);
        loops.push((lines[first].address, lines[last].address));
    }
    for Hole { extent, is_data } in program.holes(function) {
        let bytes = region.stored_between(extent.start, extent.end);
        let addresses = (extent.start - region.bias..).step_by(8);
        lines.extend(bytes.chunks(8).zip(addresses).map(|(row, address)| Line {
            address,
            encoding: row.to_vec(),
            text: if *is_data { "(data)" } else { "(bad)" }.into(),
            ..Line::default()
        }));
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

fn instruction_line(graph: &Graph, instruction: &Instruction, style: &mut IntelFormatter) -> Line {
    let region = graph.program.region_of(&graph.extent);
    // Show a relocatable file as it is stored, without the addresses made up for it.
    let address = instruction.ip() - region.bias;
    let encoding = region.stored_between(instruction.ip(), instruction.next_ip());
    let mut text = String::new();
    let shown = Decoder::with_ip(64, encoding, address, DecoderOptions::NONE).decode();
    let features: Vec<_> = decode::features(instruction).names().collect();
    if decode::newer::is_stand_in(instruction) {
        text = format!("({} instruction)", features.join(" "));
    } else {
        style.format(&shown, &mut text);
    }
    let width = decode::width(instruction);
    Line {
        address,
        encoding: encoding.to_vec(),
        text,
        target: (graph.callee(instruction).and_then(|callee| callee.symbol)).map(demangle),
        width,
        heavy: width != Width::Scalar && decode::is_heavy_operation(instruction),
        features,
        loop_depth: 0,
    }
}
