//! Reads just enough Rust to list each module's paths. Code for tests and fuzzing is left out.

use std::collections::{BTreeMap, BTreeSet};

/// Returns the text of a file below `src`.
type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;
type Segments = Vec<String>;

pub struct Library {
    /// By path without `crate::`. The root is `crate`.
    pub modules: BTreeMap<String, Module>,
}

#[derive(Default)]
pub struct Module {
    /// Every path of several segments, with braces expanded.
    pub paths: Vec<Segments>,
    pub words: BTreeSet<String>,
    /// What each name that a `use` brings in stands for.
    aliases: BTreeMap<String, Segments>,
}

impl Library {
    pub fn load(read: ReadFile) -> Self {
        let mut library = Self { modules: BTreeMap::new() };
        library.scan("crate", &tokenize(&mut &*read("lib.rs").unwrap()), read);
        library
    }

    /// Each module that names an item, and the module that defines that item.
    pub fn imports(&self) -> BTreeSet<(String, String)> {
        let mut imports = BTreeSet::new();
        for (name, module) in &self.modules {
            for path in &module.paths {
                if let Some(target) = self.resolve(name, path) {
                    imports.insert((name.clone(), target));
                }
            }
        }
        imports
    }

    /// Follows `path` through re-exports, to the last module on it.
    fn resolve(&self, from: &str, path: &[String]) -> Option<String> {
        let Some((first, rest)) = path.split_first() else { return Some(from.into()) };
        let next = match first.as_str() {
            "crate" => "crate".into(),
            "self" => from.into(),
            "super" => from.rsplit_once("::").map_or("crate", |(parent, _)| parent).into(),
            _ => child(from, first),
        };
        if self.modules.contains_key(&next) {
            return self.resolve(&next, rest);
        }
        match self.modules[from].aliases.get(first) {
            Some(alias) if alias[0] != *first => self.resolve(from, &[alias, rest].concat()),
            Some(_) => None,
            None => Some(from.into()),
        }
    }

    fn scan(&mut self, name: &str, mut tokens: &[Token], read: ReadFile) {
        use Token::{Group, Punct, Word};
        self.modules.entry(name.into()).or_default();
        while let Some((token, rest)) = tokens.split_first() {
            let module = self.modules.get_mut(name).unwrap();
            tokens = match (token, rest) {
                (Punct('#'), [Group('[', attribute), item @ ..]) if is_test_only(attribute) => {
                    let end =
                        item.iter().position(|it| matches!(it, Punct(';' | ',') | Group('{', _)));
                    &item[end.map_or(item.len(), |end| end + 1)..]
                }
                // A visibility such as `pub(in crate::protocol)` imports nothing.
                (Word(word), [Group('(', _), rest @ ..]) if word == "pub" => rest,
                (Word(word), [Word(inner), body, rest @ ..]) if word == "mod" => {
                    let inner = child(name, inner);
                    if let Group(_, body) = body {
                        self.scan(&inner, body, read);
                    } else {
                        let stem = inner.replace("::", "/");
                        let text = read(&format!("{stem}.rs")).or(read(&format!("{stem}/mod.rs")));
                        self.scan(&inner, &tokenize(&mut &*text.expect(&stem)), read);
                    }
                    rest
                }
                (Word(word), [Word(_), ..]) if word == "use" => {
                    module.add_paths(Vec::new(), rest, true)
                }
                (Word(_), [Token::Separator, ..]) => module.add_paths(Vec::new(), tokens, false),
                (Word(word), _) => {
                    module.words.insert(word.clone());
                    rest
                }
                (Group(_, inner), _) => {
                    self.scan(name, inner, read);
                    rest
                }
                _ => rest,
            };
        }
    }
}

impl Module {
    /// Takes the path or tree of paths that `tokens` start with, and returns the other tokens.
    fn add_paths<'a>(
        &mut self,
        mut path: Segments,
        tokens: &'a [Token],
        is_use: bool,
    ) -> &'a [Token] {
        use Token::{Group, Punct, Separator, Word};
        match tokens {
            [Word(word), Separator, rest @ ..] => {
                path.push(word.clone());
                self.add_paths(path, rest, is_use)
            }
            [Group('{', trees), rest @ ..] => {
                for tree in trees.split(|it| matches!(it, Punct(','))).filter(|it| !it.is_empty()) {
                    self.add_paths(path.clone(), tree, is_use);
                }
                rest
            }
            [Word(word), rest @ ..] => {
                if word != "self" {
                    path.push(word.clone());
                }
                if is_use {
                    let alias = match rest {
                        [Word(_as), Word(alias), ..] => alias,
                        _ => path.last().unwrap(),
                    };
                    self.aliases.insert(alias.clone(), path.clone());
                }
                self.paths.push(path);
                rest
            }
            // A glob, or generic arguments.
            _ => {
                self.paths.push(path);
                tokens
            }
        }
    }
}

fn child(module: &str, name: &str) -> String {
    if module == "crate" { name.into() } else { format!("{module}::{name}") }
}

/// Whether an attribute, or a condition within it, rules out every ordinary build.
fn is_test_only(condition: &[Token]) -> bool {
    match condition {
        [Token::Word(word), Token::Group(_, inner)] => {
            let mut parts = inner.split(|token| matches!(token, Token::Punct(',')));
            match word.as_str() {
                "cfg" | "all" => parts.any(is_test_only),
                "any" => parts.all(is_test_only),
                _ => false,
            }
        }
        [Token::Word(word)] => word == "test" || word == "fuzzing",
        _ => false,
    }
}

enum Token {
    Word(String),
    /// `::`
    Separator,
    Punct(char),
    /// With its opening bracket.
    Group(char, Vec<Token>),
}

/// Takes `text` up to its end or an unmatched closing bracket. Drops comments and quoted literals.
fn tokenize(text: &mut &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let word = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
        if let Some(len) = comment_or_literal(text) {
            *text = &text[len..];
        } else if word > 0 {
            tokens.push(Token::Word(text[..word].into()));
            *text = &text[word..];
        } else if let Some(rest) = text.strip_prefix("::") {
            tokens.push(Token::Separator);
            *text = rest;
        } else {
            *text = &text[first.len_utf8()..];
            match first {
                '(' | '[' | '{' => tokens.push(Token::Group(first, tokenize(text))),
                ')' | ']' | '}' => break,
                _ if first.is_whitespace() => {}
                _ => tokens.push(Token::Punct(first)),
            }
        }
    }
    tokens
}

/// The length of the comment, string or character that `text` starts with.
fn comment_or_literal(text: &str) -> Option<usize> {
    let through = |from: usize, end: &str| Some(from + text[from..].find(end)? + end.len());
    if text.starts_with("//") {
        through(2, "\n").or(Some(text.len()))
    } else if text.starts_with("/*") {
        through(2, "*/")
    } else if let Some(rest) = text.strip_prefix('r') {
        let hashes = &rest[..rest.len() - rest.trim_start_matches('#').len()];
        rest[hashes.len()..].strip_prefix('"')?;
        through(hashes.len() + 2, &format!("\"{hashes}"))
    } else if text.starts_with('"') {
        let mut end = 1;
        while text.as_bytes()[end] != b'"' {
            end += if text.as_bytes()[end] == b'\\' { 2 } else { 1 };
        }
        Some(end + 1)
    } else if text.starts_with("'\\") {
        through(3, "'")
    } else if text.starts_with('\'') && text.chars().nth(2) == Some('\'') {
        through(1, "'")
    } else {
        None
    }
}
