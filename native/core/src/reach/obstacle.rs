//! The causes of an unknown verdict.

/// Why some CPUs may take an edge or an entry, but are not sure to crash there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Obstacle {
    Branch,
    CheckedCall,
    /// With the address of the function that searches.
    Search(u64),
    LostPointer,
    Compared,
    Neighbor,
    Unwalked,
    UnseenChoice,
    Midway,
    CallersChoose,
    CallersAreTold,
    MayBeUnused,
    Refusal,
    NoWay,
    MapsCode,
    Harmless,
}

impl Obstacle {
    /// `name` is that of the function or table which the edge starts from.
    pub fn explain(self, name: &str) -> String {
        use Obstacle::*;
        let text = match self {
            Branch => &format!("A branch in {name} may be a CPU check, but could not be read."),
            CheckedCall => {
                &format!("A CPU check may decide whether a pointer in {name} is called.")
            }
            Search(at) => &format!(
                "The function at {at:#x} may pick among objects by a CPU check, which could not be read."
            ),
            LostPointer => {
                &format!("{name} has a CPU check, and a pointer in it could not be followed.")
            }
            Compared => {
                &format!("{name} compares a pointer with a function, and may never call it.")
            }
            Neighbor => &format!(
                "A word in or after {name} leads to it, but may never be used as a pointer."
            ),
            Unwalked => "A CPU check's answer gets to more code than avxscan follows.",
            UnseenChoice => &format!(
                "{name} may choose among variants, by a CPU check that was not followed there."
            ),
            Midway => &format!("{name} runs on into the middle of another function."),
            CallersChoose => {
                "It is reached from an export that may be a variant, whose callers may check the CPU."
            }
            CallersAreTold => {
                "The file tells its callers about the CPU, and what they do with that was not seen."
            }
            MayBeUnused => {
                "It is reached from an export that nothing scanned uses, but that a plug-in may."
            }
            Refusal => "The program checks the CPU as it starts, and may end before it gets here.",
            NoWay => "No way to it from an entry was found, so it may be unused.",
            MapsCode => {
                &format!("{name} makes data executable, and what runs there was not scanned.")
            }
            Harmless => {
                "A CPU without abm runs lzcnt as bsr, which does not crash but gives another result."
            }
        };
        text.to_string()
    }
}
