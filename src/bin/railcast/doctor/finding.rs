//! What is wrong, and what to do about it.

use std::fmt;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Finding {
    severity: Severity,
    pub what: String,
    /// The library's errors have theirs in `what`.
    cure: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    /// railcast works, but not as well as it could.
    Warning,
    /// Something does not work.
    Problem,
}

impl Finding {
    pub fn warning(what: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, what: what.into(), cure: None }
    }

    pub fn problem(what: impl Into<String>) -> Self {
        Self { severity: Severity::Problem, ..Self::warning(what) }
    }

    pub fn cured_by(self, cure: &str) -> Self {
        Self { cure: Some(cure.into()), ..self }
    }
}

/// Fails if there is a problem. Warnings do not count.
pub fn verdict(findings: &[Finding]) -> Result<()> {
    match findings.iter().filter(|finding| finding.severity == Severity::Problem).count() {
        0 => Ok(()),
        1 => bail!("found a problem"),
        count => bail!("found {count} problems"),
    }
}

/// Ends a report.
pub fn write_all(f: &mut fmt::Formatter<'_>, findings: &[Finding]) -> fmt::Result {
    if findings.is_empty() {
        return writeln!(f, "\nno problems found");
    }
    writeln!(f)?;
    for Finding { severity, what, cure } in findings {
        let label = if *severity == Severity::Problem { "problem" } else { "warning" };
        writeln!(f, "{label}: {what}")?;
        if let Some(cure) = cure {
            writeln!(f, "   cure: {cure}")?;
        }
    }
    Ok(())
}
