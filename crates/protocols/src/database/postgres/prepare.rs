//! Finding a PREPARE statement among those that were sent with it.
//!
//! For a statement that PREPARE has made, `pg_prepared_statements` holds the client's whole query. That may have an
//! INSERT in it too, which must not run again.

use memchr::memmem;

use super::scanner::{Text, is_in_word};

/// The one statement of `query` that prepares `name`. `None` if that is in doubt.
pub(super) fn find_prepare<'a>(query: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    let mut found =
        split(query)?.into_iter().filter(|it| prepared_name(it).as_deref() == Some(name));
    found.next().filter(|_| found.next().is_none())
}

fn split(query: &[u8]) -> Option<Vec<&[u8]>> {
    // Whether a backslash escapes a quote depends on the kind of string, on a setting and on the encoding.
    if memmem::find(query, b"\\'").is_some() {
        return None;
    }
    let mut statements = Vec::new();
    let mut start = query;
    let mut rest = Text(query);
    loop {
        rest.skip_space();
        if let [] | [b';', ..] = rest.0 {
            statements.push(&start[..start.len() - rest.0.len()]);
            let Some((_, after)) = rest.0.split_first() else { return Some(statements) };
            start = after;
        }
        rest.0 = &rest.0[token_length(rest.0)?..];
    }
}

/// The length of the word, string or other token that `text` begins with.
fn token_length(text: &[u8]) -> Option<usize> {
    let quoted_by =
        |quote: &[u8]| Some(memmem::find(&text[quote.len()..], quote)? + 2 * quote.len());
    let word = |from: usize| text[from..].iter().take_while(|it| is_in_word(**it)).count();
    match text {
        [b'\'' | b'"', ..] => quoted_by(&text[..1]),
        [b'$', next, ..] if !next.is_ascii_digit() && text.get(1 + word(1)) == Some(&b'$') => {
            quoted_by(&text[..2 + word(1)])
        }
        [first, ..] if is_in_word(*first) => {
            Some(text.iter().take_while(|it| is_in_word(**it) || **it == b'$').count())
        }
        _ => Some(1),
    }
}

fn prepared_name(statement: &[u8]) -> Option<Vec<u8>> {
    let mut text = Text(statement);
    let mut next_token = || {
        text.skip_space();
        let (token, rest) = text.0.split_at_checked(token_length(text.0)?)?;
        text.0 = rest;
        Some(token)
    };
    next_token().filter(|word| word.eq_ignore_ascii_case(b"prepare"))?;
    match next_token()? {
        [b'"', name @ .., b'"'] => Some(name.into()),
        name => Some(name.to_ascii_lowercase()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find<'a>(query: &'a str, name: &str) -> Option<&'a str> {
        find_prepare(query.as_bytes(), name.as_bytes()).map(|it| str::from_utf8(it).unwrap().trim())
    }

    #[test]
    fn only_the_prepare_is_taken_from_a_query_of_several_statements() {
        let query = "insert into t values ('; prepare p as select 0;'); -- ;\n\
                     PREPARE P (int) AS select $1, $a$;$a$, 'it''s;'; prepare \"Q\" as select 2";
        assert_eq!(find(query, "p"), Some("-- ;\nPREPARE P (int) AS select $1, $a$;$a$, 'it''s;'"));
        assert_eq!(find(query, "Q"), Some("prepare \"Q\" as select 2"));
    }

    #[test]
    fn nothing_is_taken_from_a_query_that_can_be_read_in_two_ways() {
        assert_eq!(find("prepare p as select 1; deallocate p; prepare p as select 2", "p"), None);
        assert_eq!(find(r"prepare p as select '\'; select '", "p"), None);
    }
}
