//! The notes that the walk of one function takes.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Instruction, Mnemonic, OpKind};

use super::cells::{Cell, VECTORS};
use super::cpus::{ALL, NEWEST, OLDEST, Ways};
use super::index::{self, Field, How};
use super::layout::Layout;
use super::operands::{Step, Stored};
use super::state::{ARRAY_BYTES, RAX, RSI, State, is_argument};
use super::usage::result_registers;
use super::value::{Doubt, Slot, Value};
use crate::decode::FeatureSet;
use crate::flow::Graph;

/// What becomes of an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Use {
    /// It is called here, or handed to another file to call.
    Called,
    /// It is stored, passed on or returned.
    Kept(Slot),
    /// It is in a register at a call or a return, but was copied from there, and is likely left
    /// over.
    Left,
    /// It is added to or chosen in a way that was not followed.
    Lost,
    /// It is a table, and one known entry is read. The use of that entry gets its own note.
    Read,
}

/// A call of a function of this file, or of an import.
pub(super) struct Call {
    /// The function that was being walked.
    pub caller: usize,
    pub target: u64,
    pub ways: Ways,
    /// Each register of which something is known, and from 16 on each answer on the stack.
    pub arguments: Vec<(usize, Value)>,
    /// The callee was walked as a part of its caller.
    pub is_entered: bool,
}

#[derive(Default)]
pub(super) struct Effects {
    /// What its instructions refer to, and the CPUs that get to them.
    pub mentions: BTreeMap<(u64, How), Ways>,
    /// The CPUs that use each address. That may be fewer than run the `lea` which makes it.
    pub uses: BTreeMap<(Use, u64), Ways>,
    /// Where it gets the pointers that it calls only if a check says so.
    pub checked_calls: BTreeSet<Slot>,
    /// The variables that it changes, and the pointers that it replaces, if a check fails.
    pub fallback_stores: BTreeSet<Slot>,

    /// It tests an answer's bits against an object's field, as a search for the best variant does.
    pub selects: bool,
    /// A feature or a width, the first instruction that needs it, and the CPUs that get there.
    pub needs: Vec<(&'static str, u64, Ways)>,
    seen: Vec<(Ways, (FeatureSet, [bool; 3]))>,
    /// What it leaves in variables.
    pub variables: Vec<Cell>,
    /// The fields in which it stores an answer through a pointer that its caller may have passed.
    pub fills: BTreeSet<Field>,
    /// All the fields that get an answer from it, and how sure that is.
    pub fields: BTreeMap<Field, Doubt>,
    pub calls: Vec<Call>,
    /// The CPUs on which it returns, and the registers that may hold its results.
    pub exit: Option<(Ways, Vec<(usize, Value)>)>,
    /// Something in it depends on an answer that is more than faint.
    pub has_check: bool,
    /// A check in it may end the program on some CPUs, but which is not sure.
    pub may_refuse: bool,
    /// It was walked before all that it depends on was known.
    pub is_stale: bool,
}

fn add<K: Ord>(map: &mut BTreeMap<K, Ways>, key: K, ways: Ways) {
    let known = map.entry(key).or_default();
    *known = known.or(ways);
}

impl Effects {
    /// Note what an instruction spells out: addresses, and the features that it needs.
    pub fn note(&mut self, layout: &Layout, graph: &Graph, instruction: &Instruction, ways: Ways) {
        index::mentions(layout, instruction, |address, how| {
            if how != How::Call || graph.index_at(address).is_none() {
                let mention = index::resolve(layout, (address, how));
                add(&mut self.mentions, mention, ways);
            }
        });
        // Each feature is noted once for each set of CPUs. Searching only the last few sets keeps
        // this linear, and at worst notes a feature twice.
        let mut recent = self.seen.len().saturating_sub(16)..self.seen.len();
        let at = recent
            .rfind(|&at| self.seen[at].0 == ways)
            .unwrap_or_else(|| {
                self.seen.push((ways, Default::default()));
                self.seen.len() - 1
            });
        let needs = index::new_needs(instruction, &mut self.seen[at].1);
        (self.needs).extend(needs.map(|need| (need, instruction.ip(), ways)));
    }

    /// Make no CPU sure of anything that has been noted so far.
    pub fn doubt_all(&mut self) {
        let needs = self.needs.iter_mut().map(|need| &mut need.2);
        let addresses = self.mentions.values_mut().chain(self.uses.values_mut());
        (needs.chain(addresses)).for_each(|ways| *ways = ways.unsure());
        self.seen.clear();
    }

    pub fn use_addresses(&mut self, layout: &Layout, value: &Value, ways: Ways, how: Use) {
        if let (Use::Called, Some(Slot::Variable(at))) = (how, value.slot()) {
            add(&mut self.mentions, (at, How::Call), ways);
        }
        for (ways, number) in value.choices(ways) {
            let target = layout.past_stub(number);
            if layout.is_target(target) {
                add(&mut self.uses, (how, target), ways);
            }
        }
    }

    /// Note the addresses that a function returns. What an IFUNC's resolver returns gets called.
    pub fn note_results(&mut self, layout: &Layout, state: &State, is_resolver: bool) {
        let results = result_registers(layout).iter();
        for &number in results.filter(|&&n| n == RAX || state.fresh >> n & 1 != 0) {
            let how = match is_resolver {
                _ if number != RAX && !layout.is_go || state.is_left_over(number) => Use::Left,
                true => Use::Called,
                false => Use::Kept(Slot::Other),
            };
            self.use_addresses(layout, &state.registers[number], state.ways, how);
        }
    }

    /// Note what an instruction is about to do with the addresses and answers in its operands.
    pub fn note_operands(&mut self, step: &Step) {
        use Mnemonic::{Add, And, Andn, Cmp, Lea, Nop, Test};
        let (instruction, layout, ways) = (step.instruction, step.context.layout, step.state.ways);
        let (mnemonic, count) = (instruction.mnemonic(), instruction.op_count());
        let is_followed = |value: &Value| value.parts().all(|(_, bits)| bits.exact().is_some());
        if instruction.is_string_instruction() {
            return self.use_addresses(layout, &step.state.registers[RSI], ways, Use::Lost);
        }
        if mnemonic != Nop && instruction.op_kinds().any(|kind| kind == OpKind::Memory) {
            let (address, (base, index)) = (step.address(), step.address_parts());
            self.has_check |= address.is_answer();
            if !is_followed(&address) {
                self.use_addresses(layout, &base, ways, Use::Lost);
                self.use_addresses(layout, &index, ways, Use::Lost);
            } else if mnemonic != Lea && !instruction.is_ip_rel_memory_operand() {
                let table = step.state.get(instruction.memory_base());
                for table in [table, base] {
                    self.use_addresses(layout, &table, ways, Use::Read);
                }
                for (ways, at) in address.choices(ways).filter(|c| layout.is_variable(c.1)) {
                    add(&mut self.mentions, (at, How::Load), ways);
                }
            }
        }
        if step.is_cmov() {
            let outcome = step.outcome();
            self.has_check |= outcome.is_about_cpu() && !outcome.is_faint;
        } else if matches!(mnemonic, Add | And | Andn | Cmp | Test) {
            let (a, b) = (step.read(count - 2), step.read(count - 1));
            for (value, other) in [(&a, &b), (&b, &a)] {
                if mnemonic == Add && !is_followed(other) {
                    self.use_addresses(layout, value, ways, Use::Lost);
                }
                let is_field = match other.slot() {
                    Some(Slot::Variable(at)) => step.context.nodes.table_holding(at).is_some(),
                    slot => matches!(slot, Some(Slot::Field(_))),
                };
                self.selects |= !matches!(mnemonic, Add | Cmp) && is_field && value.is_flags();
            }
        }
    }

    pub fn note_store(&mut self, step: &Step, &(address, offset, ref value): &Stored) {
        let (instruction, layout, ways) = (step.instruction, step.context.layout, step.state.ways);
        let offset = (instruction.memory_displacement32()).wrapping_add(offset as u32);
        let how = Use::Kept(address.map_or(Slot::Field(offset), Slot::Variable));
        let is_checked = ways.steady != ALL;
        let is_address = (value.numbers(ways.possible)).any(|(_, at)| layout.is_target(at));
        if is_checked && is_address {
            // A pointer that was stored there earlier may now be overwritten on these CPUs.
            for (_, earlier) in self.uses.range_mut((how, 0)..=(how, u64::MAX)) {
                earlier.sure &= !ways.possible;
                earlier.plain &= !ways.possible;
            }
        }
        self.use_addresses(layout, value, ways, how);
        let bytes = instruction.memory_size().size().min(8) as u8;
        // After a check that could not be read, any side may be the one that older CPUs take.
        let is_for_older = ways.possible & NEWEST == 0;
        if is_for_older || is_checked && ways.possible & OLDEST != 0 {
            let (base, index) = step.address_parts();
            let array = [base, index].iter().flat_map(Value::exact).max();
            let variable = address.or(array.filter(|&at| layout.is_variable(at)));
            let is_null = bytes == 8 && matches!(instruction.try_immediate(1), Ok(0));
            let is_pointer = is_null || value.is_exactly(|at| layout.is_function(at));
            let field = (is_pointer && is_for_older).then_some(Slot::Field(offset));
            (self.fallback_stores).extend(variable.map(Slot::Variable).or(field));
        }
        let is_set_by_check = is_checked && value.exact().is_some_and(|number| number != 0);
        let is_argument = is_argument(&step.state.get(instruction.memory_base()));
        let is_near_check = step.context.near_check.contains(&step.function);
        let is_direct = value.is_flags() && (value.parts().count() > 1 || is_near_check);
        let is_answer = is_direct
            || is_argument && value.is_flags()
            || bytes < 8 && (value.is_answer() || is_set_by_check);
        // A check may report its failure through a pointer, as in `*error = message`.
        let is_report = is_argument && address.is_none() && is_for_older;
        let field = index::field_of(instruction);
        self.fills.extend(field.filter(|_| is_report && bytes == 8));
        let field = match field {
            _ if address.is_some() || is_address || !is_answer => None,
            None if instruction.memory_size().size() > 8 => Some((offset, bytes)),
            None => is_direct.then_some((offset, ARRAY_BYTES)),
            field => field,
        };
        // A field that is only derived from an answer counts as faint. Otherwise answers would
        // spread from field to field until all data were doubtful.
        let is_direct = is_direct || is_set_by_check && ways.possible != ALL;
        (self.fills).extend(field.filter(|_| is_direct || is_argument));
        self.add_fields(field, Doubt::of(is_direct));
    }

    pub fn add_fields(&mut self, fields: impl IntoIterator<Item = Field>, doubt: Doubt) {
        for field in fields {
            let known = self.fields.entry(field).or_insert(doubt);
            *known = doubt.max(*known);
        }
    }

    /// Note those of the variables that have been set which are `wanted`.
    pub fn note_variables(&mut self, state: &State, wanted: impl Fn(&Cell) -> bool) {
        let cells = state.memory.starting_in(0..VECTORS).iter();
        (self.variables).extend(cells.filter(|cell| wanted(cell)).cloned());
    }
}
