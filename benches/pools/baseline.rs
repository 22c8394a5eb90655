//! `--baseline`: another build of this harness, whose millpond cases run alongside this build's.
//!
//! Two interfaces must stay compatible between builds: the output of `--list-variants`, and the
//! variables and commands that `process` describes.

use std::collections::BTreeSet;
use std::path::{self, PathBuf};
use std::process::Command;

use crate::case::{Case, Implementation, Variant, format_value_name};
use crate::scenarios::{self, Scenario};
use crate::workload::Workload;

#[derive(Clone, Debug)]
pub struct Baseline {
    pub executable: PathBuf,
    /// The lines that the executable prints for `--list-variants`.
    variants: BTreeSet<String>,
}

impl Baseline {
    /// Runs the executable at `path` to find the variants that it implements.
    pub fn load(path: &str) -> Result<Baseline, String> {
        let executable = path::absolute(path).map_err(|error| error.to_string())?;
        let output = Command::new(&executable)
            .args(["--bench", "--list-variants"])
            .output()
            .map_err(|error| format!("cannot run {}: {error}", executable.display()))?;
        let variants: BTreeSet<_> =
            String::from_utf8_lossy(&output.stdout).lines().map(String::from).collect();
        if !output.status.success() || variants.is_disjoint(&list_variants()) {
            return Err(format!(
                "not a build of this harness: --list-variants printed no known variant ({})",
                output.status
            ));
        }
        Ok(Baseline { executable, variants })
    }

    /// Inserts a `baseline` case after each millpond case that the baseline implements.
    pub fn add_cases(&self, scenario: &mut Scenario) {
        let find_baseline_case = |case: Case| {
            let is_implemented =
                self.variants.contains(&format_variant(scenario.workload, case.variant));
            case.baseline_case().filter(|_| is_implemented)
        };
        let pairs = scenario.cases.iter().flat_map(|&case| [Some(case), find_baseline_case(case)]);
        scenario.cases = pairs.flatten().collect();
    }
}

/// Returns `workload:variant` for each combination that this build's millpond client implements.
pub fn list_variants() -> BTreeSet<String> {
    let mut variants = BTreeSet::new();
    for scenario in scenarios::all() {
        let cases =
            scenario.cases.iter().filter(|case| case.implementation == Implementation::Millpond);
        variants.extend(cases.map(|case| format_variant(scenario.workload, case.variant)));
    }
    variants
}

fn format_variant(workload: Workload, variant: Variant) -> String {
    format!("{}:{}", format_value_name(&workload), format_value_name(&variant))
}
