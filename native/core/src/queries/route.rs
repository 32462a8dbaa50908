//! Whether a call reaches a given function with no frame in between: directly, or by tail calls.

use std::collections::HashMap;

use super::binary::Binary;
use super::calls::CallInstruction;
use crate::error::Result;
use crate::flow::is_jump;
use crate::formats::Role;
use crate::recover::Program;

const MOST_TAIL_CALLS: usize = 6;

/// The function to reach. Here and in a `Route`, a file is an index into those given to `route`.
pub struct Goal {
    pub file: Option<usize>,
    pub address: Option<u64>,
    pub symbol: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Route {
    /// Each jump with its file, outermost first, as far as there is only one way.
    pub tail_calls: Vec<(usize, CallInstruction)>,
    /// False if it passes through a function pointer, or a file that is not at hand.
    pub proven: bool,
}

/// How a call in `files[file]` gets to the goal, or None if it cannot.
pub fn route(
    files: &[&Binary],
    file: usize,
    call: &CallInstruction,
    goal: Goal,
) -> Result<Option<Route>> {
    let known = HashMap::new();
    Search { files, goal, known }.follow(file, call, 0)
}

struct Search<'s> {
    files: &'s [&'s Binary],
    goal: Goal,
    known: HashMap<(usize, u64), Option<Route>>,
}

impl Search<'_> {
    fn follow(
        &mut self,
        file: usize,
        call: &CallInstruction,
        depth: usize,
    ) -> Result<Option<Route>> {
        if call.enters(self.goal.symbol.as_deref(), None) {
            return ends(true);
        }
        if let Some(target) = call.target {
            return self.enter(file, target, depth);
        }
        let Some(name) = &call.symbol else {
            return ends(false);
        };
        for library in self.goal.file.into_iter().chain(0..self.files.len()) {
            let find = |p: &Program| p.symbols.function_named(name).map(|s| (s.role, s.address));
            match self.files[library].with_kept_program(find)? {
                // Calls to an IFUNC go to one of its variants, which are in the same file.
                Some((Role::Resolver, _)) if self.goal.file == Some(library) => return ends(true),
                Some((_, address)) => return self.enter(library, address, depth),
                None => {}
            }
        }
        ends(false)
    }

    fn enter(&mut self, file: usize, address: u64, depth: usize) -> Result<Option<Route>> {
        if let Some(known) = self.known.get(&(file, address)) {
            return Ok(known.clone());
        }
        // A cycle of jumps leads nowhere.
        self.known.insert((file, address), None);
        let route = self.search(file, address, depth)?;
        self.known.insert((file, address), route.clone());
        Ok(route)
    }

    fn search(&mut self, file: usize, address: u64, depth: usize) -> Result<Option<Route>> {
        let function = self.files[file].with_kept_program(|program| exits(program, address))?;
        let start = function.as_ref().map_or(address, |(start, _)| *start);
        if (self.goal.file, self.goal.address) == (Some(file), Some(start)) {
            return ends(true);
        }
        let Some((_, jumps)) = function.filter(|_| depth < MOST_TAIL_CALLS) else {
            return ends(false);
        };
        let mut ways = Vec::new();
        for jump in jumps {
            let onward = self.follow(file, &jump, depth + 1)?;
            ways.extend(onward.map(|route| (jump, route)));
        }
        if ways.iter().any(|(_, route)| route.proven) {
            ways.retain(|(_, route)| route.proven);
        }
        Ok(ways.pop().map(|(jump, mut route)| {
            // An indirect jump may as well be a switch, so it is never taken for a call.
            match ways.is_empty() && (jump.target.is_some() || jump.symbol.is_some()) {
                true => route.tail_calls.insert(0, (file, jump)),
                false => route.tail_calls.clear(),
            }
            route
        }))
    }
}

fn ends(proven: bool) -> Result<Option<Route>> {
    let tail_calls = Vec::new();
    Ok(Some(Route { tail_calls, proven }))
}

/// The start of the function that holds an address, and the jumps by which it may leave.
fn exits(program: &Program, address: u64) -> Option<(u64, Vec<CallInstruction>)> {
    let function = program.function_at(address)?;
    let mut jumps = Vec::new();
    program.decode(function, |instruction, _| {
        if instruction.is_jmp_near_indirect()
            || is_jump(instruction) && !function.contains(&instruction.near_branch_target())
        {
            jumps.push(CallInstruction::new(program, instruction));
        }
    });
    Some((function.start, jumps))
}
