//! Where to put breakpoints so that they fire once each time a function's wide part runs.

use avxkit_core::ControlFlow;
use iced_x86::{Instruction, Mnemonic};

use crate::address::ImageAddress;
use crate::block::Block;

pub struct Site {
    pub address: ImageAddress,
    pub license: u8,
    /// "before" the wide code, "after" it, or "within" its loop, where every iteration hits.
    pub kind: &'static str,
}

/// As near to the wide code as can be: OpenSSL's functions jump into the middle of each other's.
fn latest_start<'a>(block: &'a [Instruction], kind: &str) -> &'a Instruction {
    let is_late_enough = |i: &&Instruction| kind == "after" || Block::of(&[**i]).license > 0;
    block
        .iter()
        .find(is_late_enough)
        .unwrap_or(&block[block.len() - 1])
}

pub(crate) fn sites(flow: &ControlFlow) -> Vec<Site> {
    let count = flow.blocks.len();
    let code = |block: usize| &flow.instructions[flow.blocks[block].0.clone()];
    let next = |block: usize| &flow.blocks[block].1;
    let licenses: Vec<_> = (0..count).map(|b| Block::of(code(b)).license).collect();
    // The blocks from which every path runs such code.
    let mut leads: Vec<_> = licenses.iter().map(|&license| license > 0).collect();
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for block in (0..count).rev() {
            if !leads[block] && !next(block).is_empty() && next(block).iter().all(|&b| leads[b]) {
                (leads[block], changed) = (true, true);
            }
        }
    }
    // Marks what `start` reaches, going on only from the blocks that `passes`.
    let spread = |start: usize, seen: &mut [bool], passes: &dyn Fn(usize) -> bool| {
        let mut waiting = vec![start];
        while let Some(block) = waiting.pop() {
            if !std::mem::replace(&mut seen[block], true) && passes(block) {
                waiting.extend(next(block));
            }
        }
    };
    // Besides the entry, the cases of a jump table that was not found start paths too.
    let (mut reached, mut first) = (vec![false; count], vec![false; count]);
    let is_padding = |i: &Instruction| matches!(i.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
    for start in 0..count {
        if !reached[start] && !code(start).iter().all(is_padding) {
            spread(start, &mut first, &|block| !leads[block]);
            spread(start, &mut reached, &|_| true);
        }
    }
    let mut found = Vec::new();
    for start in (0..count).filter(|&block| first[block] && leads[block]) {
        let mut seen = vec![false; count];
        spread(start, &mut seen, &|block| leads[block]);
        let (inside, exits): (Vec<_>, Vec<_>) =
            (0..count).filter(|&b| seen[b]).partition(|&b| leads[b]);
        let license = inside
            .iter()
            .map(|&block| licenses[block])
            .max()
            .unwrap_or(1);
        let site = |block: usize, kind| Site {
            address: ImageAddress(latest_start(code(block), kind).ip()),
            license,
            kind,
        };
        let calls = |&block: &usize| code(block).iter().any(|i| i.mnemonic() == Mnemonic::Call);
        let loops = inside.iter().any(|&block| next(block).contains(&start));
        // A call in the loop may take long, so that each iteration is a burst.
        if !loops || inside.iter().any(calls) {
            // The only way on may be one that a neighbor jumps into.
            let is_in_loop = |block: usize| {
                let mut seen = vec![false; count];
                (next(block).iter()).for_each(|&after| spread(after, &mut seen, &|_| true));
                seen[block]
            };
            let block = match next(start)[..] {
                [only] if licenses[start] == 0 && !is_in_loop(only) => only,
                _ => start,
            };
            found.push(site(block, "before"));
        } else if !exits.is_empty() && exits.iter().all(|&exit| !first[exit]) {
            found.extend(exits.iter().map(|&exit| site(exit, "after")));
        } else {
            found.push(site(start, "within"));
        }
    }
    found.sort_by_key(|site| site.address);
    found.dedup_by_key(|site| site.address);
    found
}
