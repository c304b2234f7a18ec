//! Peers' text, made fit for logs and terminals.

/// Escapes what a terminal would act on, or what would start a line of its own in a log. Text that
/// is already quoted or escaped stays as it is.
pub(crate) fn inert(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}
