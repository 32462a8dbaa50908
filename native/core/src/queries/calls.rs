//! The calls that a file makes, and where they lead with no frame in between.

use std::collections::HashMap;

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::binary::Binary;
use crate::error::Result;
use crate::flow::is_jump;
use crate::formats::Role;
use crate::recover::Program;

const MOST_TAIL_CALLS: usize = 6;

/// A call, or the jump of a tail call. With neither target nor symbol, a pointer decides.
#[derive(Clone, Debug)]
pub struct CallInstruction {
    pub address: u64,
    pub end: u64,
    /// Where it goes in the same file, unless that is a PLT stub.
    pub target: Option<u64>,
    /// The name that the dynamic linker binds it to, through the PLT or the GOT.
    pub symbol: Option<String>,
    /// The address that it holds, stub or not. None if it goes through a register or memory.
    pub operand: Option<u64>,
}

impl CallInstruction {
    fn new(program: &Program, instruction: &Instruction) -> Self {
        let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
        let operand = is_direct.then(|| instruction.near_branch64());
        let import = program.callee(instruction).filter(|callee| callee.imported);
        CallInstruction {
            address: instruction.ip(),
            end: instruction.next_ip(),
            target: operand.filter(|_| import.is_none()),
            symbol: import.and_then(|callee| callee.symbol).map(str::to_owned),
            operand,
        }
    }

    /// Whether it goes straight to a function. Only one in the same file has an `address`.
    pub fn enters(&self, symbol: Option<&str>, address: Option<u64>) -> bool {
        (symbol.is_some() && symbol == self.symbol.as_deref())
            || (address.is_some() && address == self.operand)
    }
}

impl Binary {
    pub fn call_ending_at(&self, address: u64) -> Result<Option<CallInstruction>> {
        let program = self.program()?;
        let function = program.function_at(address.wrapping_sub(1));
        let is_it = |i: &Instruction| i.next_ip() == address && i.mnemonic() == Mnemonic::Call;
        let call = function.and_then(|f| program.instructions(f).into_iter().find(is_it));
        Ok(call.map(|call| CallInstruction::new(program, &call)))
    }

    pub fn imports(&self) -> Result<Vec<String>> {
        let imports = self.program()?.image.imports.iter();
        Ok(imports.map(|name| name.text().into()).collect())
    }

    pub fn defines(&self, name: &str) -> Result<bool> {
        Ok(self.program()?.symbols.function_named(name).is_some())
    }
}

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

/// None if there is no way.
type Found = Result<Option<Route>>;

/// How a call in `files[file]` gets to the goal: directly, or by tail calls.
pub fn route(files: &[&Binary], file: usize, call: &CallInstruction, goal: Goal) -> Found {
    let known = HashMap::new();
    Search { files, goal, known }.follow(file, call, 0)
}

struct Search<'s> {
    files: &'s [&'s Binary],
    goal: Goal,
    known: HashMap<(usize, u64), Option<Route>>,
}

impl Search<'_> {
    fn follow(&mut self, file: usize, call: &CallInstruction, depth: usize) -> Found {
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
            match self.files[library].program()?.symbols.function_named(name) {
                // Calls to an IFUNC go to one of its variants, which are in the same file.
                Some(s) if s.role == Role::Resolver && self.goal.file == Some(library) => {
                    return ends(true);
                }
                Some(symbol) => return self.enter(library, symbol.address, depth),
                None => {}
            }
        }
        ends(false)
    }

    fn enter(&mut self, file: usize, address: u64, depth: usize) -> Found {
        if let Some(known) = self.known.get(&(file, address)) {
            return Ok(known.clone());
        }
        let program = self.files[file].program()?;
        let function = program.function_at(address);
        let start = function.map_or(address, |function| function.start);
        if (self.goal.file, self.goal.address) == (Some(file), Some(start)) {
            return ends(true);
        }
        let Some(function) = function.filter(|_| depth < MOST_TAIL_CALLS) else {
            return ends(false);
        };
        // A cycle of jumps leads nowhere.
        self.known.insert((file, address), None);
        let leaves = |i: &Instruction| {
            i.is_jmp_near_indirect() || is_jump(i) && !function.contains(&i.near_branch_target())
        };
        let mut ways = Vec::new();
        for jump in program.instructions(function).into_iter().filter(leaves) {
            let jump = CallInstruction::new(program, &jump);
            ways.extend(self.follow(file, &jump, depth + 1)?.map(|way| (jump, way)));
        }
        if ways.iter().any(|(_, route)| route.proven) {
            ways.retain(|(_, route)| route.proven);
        }
        let route = ways.pop().map(|(jump, mut route)| {
            // An indirect jump may as well be a switch, so it is never taken for a call.
            match ways.is_empty() && (jump.target.is_some() || jump.symbol.is_some()) {
                true => route.tail_calls.insert(0, (file, jump)),
                false => route.tail_calls.clear(),
            }
            route
        });
        self.known.insert((file, address), route.clone());
        Ok(route)
    }
}

fn ends(proven: bool) -> Found {
    let tail_calls = Vec::new();
    Ok(Some(Route { tail_calls, proven }))
}
