//! The commands and files in the project's Markdown, so that a test runs what a user would copy.

use std::fs;
use std::path::Path;

/// One page, or any other file of the repository.
pub(super) struct Guide {
    path: &'static str,
    pub(super) text: String,
}

impl Guide {
    pub(super) fn open(path: &'static str) -> Self {
        let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path));
        Self { path, text: text.unwrap() }
    }

    /// The first fenced block in `language` that contains `text`.
    pub(super) fn block(&self, language: &str, text: &str) -> &str {
        let found = self.blocks(language).find(|block| block.contains(text));
        found.unwrap_or_else(|| panic!("{} has no {language} block with {text:?}", self.path))
    }

    /// The first shell command that contains `text`, without its comment or a final `&`. An example that cargo
    /// would build and run is run as it is built already.
    pub(super) fn command(&self, text: &str) -> String {
        let script = self.block("sh", text).replace("\\\n", "");
        let line = script.lines().find(|line| line.contains(text)).unwrap();
        let command = line.split(" #").next().unwrap().trim().trim_end_matches(" &");
        match command.strip_prefix("cargo run --bin ") {
            Some(example) => example.replacen(" -- ", " ", 1),
            None => command.into(),
        }
    }

    fn blocks(&self, language: &str) -> impl Iterator<Item = &str> {
        let fenced = self.text.split("```").skip(1).step_by(2);
        fenced.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
    }
}
