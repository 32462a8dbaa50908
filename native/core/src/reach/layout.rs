//! What an address stands for: a function, a variable, or something of another file.

use std::collections::{BTreeSet, HashMap};

use super::cpus::ALL;
use super::value::{Bits, Value};
use crate::formats::{DataSection, Extent, Linkage};
use crate::names::Name;
use crate::recover::{Pointers, Program, holder};

/// Each import gets a made-up address from here on, with room for the fields of a variable.
const FIRST_IMPORT: u64 = 0x7d00 << 32;
pub(super) const IMPORT_BYTES: u64 = 1 << 16;

pub(super) struct Layout<'p> {
    pub program: &'p Program<'p>,
    pub linkage: Linkage<'p>,
    pub imports: Vec<&'p str>,
    pub is_go: bool,
    /// Those to imports too.
    pub pointers: Pointers,
    /// The program's copies of imported variables, and their imports. Sorted.
    copies: Vec<(Extent, usize)>,
    /// The addresses of the IFUNC resolvers.
    pub resolvers: BTreeSet<u64>,
}

impl<'p> Layout<'p> {
    pub fn new(program: &'p Program<'p>) -> Self {
        let (image, linkage) = (&program.image, program.image.tables.linkage());
        let (mut imports, mut numbers) = (Vec::new(), HashMap::new());
        let mut import = |name: Name<'p>| {
            let name = str::from_utf8(name.unversioned()).unwrap_or_default();
            *numbers.entry(name).or_insert_with(|| {
                imports.push(name);
                imports.len() - 1
            })
        };
        let mut bound: Vec<_> = image.slots.iter().map(|(at, to)| (*at, *to)).collect();
        bound.sort_unstable_by_key(|&(place, _)| place);
        let mut pointers = Vec::new();
        for (place, to) in bound.iter().chain(&linkage.bound_pointers) {
            let target = (to.address).unwrap_or_else(|| address_of_import(import(to.name)));
            pointers.push((*place, target));
        }
        let mut copies: Vec<_> = (linkage.copied_variables.iter())
            .map(|v| (v.address..v.address.saturating_add(v.size), import(v.name)))
            .collect();
        copies.sort_unstable_by_key(|(extent, _)| extent.start);
        let mut layout = Layout {
            program,
            linkage,
            is_go: program.symbols.function_named("runtime.main").is_some(),
            imports,
            pointers: Pointers::default(),
            copies,
            resolvers: program.resolvers(),
        };
        pointers.extend(image.tables.pointers());
        let is_pointer = |place, to| layout.is_target(to) && layout.section_at(place).is_some();
        pointers.extend(image.plain_words().filter(|&(at, to)| is_pointer(at, to)));
        layout.pointers = Pointers::new(pointers);
        layout
    }

    pub fn function_holding(&self, address: u64) -> Option<usize> {
        holder(&self.program.functions, address)
    }

    pub fn function_starting(&self, address: u64) -> Option<usize> {
        (self.function_holding(address)).filter(|&f| self.program.functions[f].start == address)
    }

    pub fn section_at(&self, address: u64) -> Option<&DataSection> {
        let data = &self.linkage.data;
        let next = data.get(data.partition_point(|section| section.extent.end <= address));
        next.filter(|section| section.extent.start <= address)
    }

    /// Whether a number is the address of a function, of data or of an import.
    pub fn is_target(&self, number: u64) -> bool {
        match number {
            0 => false,
            FIRST_IMPORT.. => self.import_at(number).is_some(),
            _ if self.program.image.is_code(number) => self.is_function(number),
            _ => self.section_at(number).is_some(),
        }
    }

    /// Whether a value may be such an address, on any CPU.
    pub fn has_address(&self, value: &Value) -> bool {
        value.numbers(ALL).any(|(_, number)| self.is_target(number))
    }

    /// A slot, as of the GOT, is filled by the loader alone, wherever it lies.
    pub fn is_slot(&self, address: u64) -> bool {
        self.program.image.slots.contains_key(&address)
    }

    pub fn is_variable(&self, address: u64) -> bool {
        self.section_at(address).is_some_and(|s| s.writable) && !self.is_slot(address)
    }

    pub fn is_function(&self, address: u64) -> bool {
        self.function_starting(address).is_some()
    }

    pub fn is_pointed_to(&self, address: u64) -> bool {
        self.places_of(address).next().is_some()
    }

    pub fn import_at(&self, address: u64) -> Option<usize> {
        if let Some(offset) = address.checked_sub(FIRST_IMPORT) {
            return Some((offset / IMPORT_BYTES) as usize).filter(|&at| at < self.imports.len());
        }
        if self.program.image.is_undefined(address) {
            let target = self.pointer_at(address & !15)?;
            return (target >= FIRST_IMPORT).then(|| self.import_at(target))?;
        }
        let next = self.copies.partition_point(|copy| copy.0.end <= address);
        let (extent, import) = self.copies.get(next)?;
        (extent.start <= address).then_some(*import)
    }

    /// All the addresses by which code may name an import: its made-up ones, its copy in a program,
    /// and its address in a file that is yet to be linked.
    pub fn extents_of(&self, import: usize) -> impl Iterator<Item = Extent> {
        let own = address_of_import(import);
        let copies = self.copies.iter().filter(move |copy| copy.1 == import);
        let undefined = self.program.image.first_undefined.unwrap_or(u64::MAX)..u64::MAX;
        let stubs = (self.pointers_in(undefined).iter()).filter(move |&&(_, to)| to == own);
        let stubs = stubs.map(|&(at, _)| at & !15..(at | 15) + 1);
        let others = copies.map(|copy| copy.0.clone()).chain(stubs);
        others.chain(std::iter::once(own..own + IMPORT_BYTES))
    }

    pub fn size_of(&self, function: usize) -> u64 {
        let extent = &self.program.functions[function];
        extent.end - extent.start
    }

    pub fn start_of(&self, function: usize) -> u64 {
        self.program.functions[function].start
    }

    /// The C string at an address, if it is one word.
    pub fn word_at(&self, address: u64) -> Option<&'p str> {
        let bytes = self.program.image.memory.bytes_from(address)?;
        let length = bytes.iter().take(256).position(|b| !b.is_ascii_graphic())?;
        (length > 0 && bytes[length] == 0).then(|| str::from_utf8(&bytes[..length]).ok())?
    }

    /// The name of an import, or of a function of this file.
    pub fn name_at(&self, address: u64) -> &'p str {
        match self.import_at(address) {
            Some(import) => self.imports[import],
            None => self.program.symbol_at(address).unwrap_or_default(),
        }
    }

    pub fn pointers_in(&self, extent: Extent) -> &[(u64, u64)] {
        self.pointers.within(extent)
    }

    /// Where data holds a pointer to an address, the loader's slots aside.
    pub fn places_of(&self, target: u64) -> impl Iterator<Item = u64> {
        (self.pointers.places_of(target)).filter(|&at| !self.is_slot(at))
    }

    pub fn pointer_at(&self, place: u64) -> Option<u64> {
        self.pointers.at(place)
    }

    /// Where a call to an address ends up, past any PLT stub.
    pub fn past_stub(&self, address: u64) -> u64 {
        let slot = match self.program.image.is_undefined(address) {
            true => Some(address),
            false => self.program.slot_of_stub(address),
        };
        let slot = slot.filter(|&slot| self.is_slot(slot));
        slot.and_then(|at| self.pointer_at(at)).unwrap_or(address)
    }

    /// What memory holds once the file is loaded.
    pub fn initial(&self, address: u64, bytes: usize) -> Value {
        if let Some(target) = self.pointer_at(address).filter(|_| bytes == 8) {
            return Value::exactly(target);
        }
        let mut word = [0; 8];
        match self.program.image.memory.bytes_from(address) {
            Some(stored) => word.iter_mut().zip(stored).for_each(|(a, b)| *a = *b),
            None if self.is_variable(address) => {}
            None => return Value::UNKNOWN,
        }
        Value::Plain(Bits::exactly(u64::from_le_bytes(word)).low(bytes))
    }
}

fn address_of_import(import: usize) -> u64 {
    FIRST_IMPORT + IMPORT_BYTES * import as u64
}
