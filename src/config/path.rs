//! Paths as people write them in quotes or in a variable, where no shell expands them.
//!
//! The command line includes this file too.

use std::{
    env,
    ffi::{CStr, CString, OsStr, OsString},
    mem::MaybeUninit,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    ptr,
};

const RANK: &[u8] = b"{rank}";
/// Room for the text of one entry in the user database.
const MAX_USER_ENTRY: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("cannot expand {path:?}: {reason}")]
pub(crate) struct Unexpanded {
    path: PathBuf,
    reason: String,
}

/// Expands `$NAME` and `${NAME}`, then `{rank}` if there is a `rank`, then a leading `~` or
/// `~user`.
///
/// What looks like one of those and is left over is a mistake, unless a file has that very name.
pub(crate) fn expand(path: &Path, rank: Option<u32>) -> Result<PathBuf, Unexpanded> {
    let failed = |reason| Unexpanded { path: path.to_owned(), reason };
    let mut text = expand_variables(path.as_os_str().as_bytes());
    if let Some(rank) = rank {
        text = expand_rank(&text, rank);
    }
    let expanded = PathBuf::from(OsString::from_vec(expand_home(&text).map_err(failed)?));
    for part in expanded.ancestors() {
        if let Some(name) = part.file_name()
            && let Some(reason) = leftover(name, rank.is_some())
            && part.symlink_metadata().is_err()
        {
            return Err(failed(reason));
        }
    }
    Ok(expanded)
}

/// Leaves a variable that is unset or empty as it is.
fn expand_variables(mut text: &[u8]) -> Vec<u8> {
    let mut expanded = Vec::new();
    while let Some((&byte, rest)) = text.split_first() {
        text = rest;
        if byte == b'$'
            && let Some((name, rest)) = split_name(text)
            && let Some(value) = env::var_os(OsStr::from_bytes(name))
            && !value.is_empty()
        {
            expanded.extend(value.as_bytes());
            text = rest;
        } else {
            expanded.push(byte);
        }
    }
    expanded
}

/// The variable's name at the start of `text`, and what follows it.
fn split_name(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let braced = text.strip_prefix(b"{");
    let text = braced.unwrap_or(text);
    let (name, rest) = text.split_at(text.iter().take_while(|&&byte| is_in_name(byte)).count());
    let rest = if braced.is_some() { rest.strip_prefix(b"}")? } else { rest };
    (!name.is_empty()).then_some((name, rest))
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

/// Leaves `${rank}` as it is, since that is a variable.
fn expand_rank(mut text: &[u8], rank: u32) -> Vec<u8> {
    let mut expanded = Vec::new();
    while let Some((&byte, rest)) = text.split_first() {
        if text.starts_with(RANK) && !expanded.ends_with(b"$") {
            expanded.extend(rank.to_string().as_bytes());
            text = &text[RANK.len()..];
        } else {
            expanded.push(byte);
            text = rest;
        }
    }
    expanded
}

fn expand_home(text: &[u8]) -> Result<Vec<u8>, String> {
    let Some(after) = text.strip_prefix(b"~") else { return Ok(text.to_vec()) };
    let (user, rest) = after.split_at(after.iter().take_while(|&&byte| byte != b'/').count());
    let home = if user.is_empty() {
        env::home_dir().ok_or("HOME is not set, and this user has no home directory on record")?
    } else if let Some(home) = home_of(user) {
        home
    } else if Path::new(OsStr::from_bytes(&text[..=user.len()])).symlink_metadata().is_ok() {
        return Ok(text.to_vec());
    } else {
        let user = OsStr::from_bytes(user);
        return Err(format!("this host has no user {user:?}; start with ./ to mean a file's name"));
    };
    if !home.is_absolute() {
        return Err(format!("the home directory, {home:?}, is not an absolute path"));
    }
    Ok([home.as_os_str().as_bytes(), rest].concat())
}

fn home_of(user: &[u8]) -> Option<PathBuf> {
    let user = CString::new(user).ok()?;
    let mut entry = MaybeUninit::uninit();
    let mut found = ptr::null_mut();
    let mut text = vec![0; MAX_USER_ENTRY];
    // SAFETY: `text` has the length given. `found` is then null or points to `entry`, whose strings
    // lie in `text` and end in a zero. Both outlive the copy.
    unsafe {
        libc::getpwnam_r(
            user.as_ptr(),
            entry.as_mut_ptr(),
            text.as_mut_ptr(),
            text.len(),
            &mut found,
        );
        let home = found.as_ref().map(|entry| entry.pw_dir).filter(|home| !home.is_null())?;
        Some(OsStr::from_bytes(CStr::from_ptr(home).to_bytes()).into())
    }
}

/// Why a file's `name` looks as if it was meant to be expanded.
fn leftover(name: &OsStr, has_rank: bool) -> Option<String> {
    let bytes = name.as_bytes();
    let is_dollar =
        |pair: &[u8]| pair[0] == b'$' && (is_in_name(pair[1]) || b"{($".contains(&pair[1]));
    if bytes.windows(2).any(is_dollar) || bytes.contains(&b'`') {
        return Some(format!(
            "{name:?} names a variable that is unset or empty here, or needs a shell"
        ));
    }
    let cure =
        if has_rank { "only {rank} is replaced" } else { "nothing in braces is replaced here" };
    let has_braces = bytes.contains(&b'{') || bytes.contains(&b'}');
    has_braces.then(|| format!("there is no {name:?}, and {cure}"))
}
