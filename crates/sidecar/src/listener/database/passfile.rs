//! PostgreSQL's password file: <https://www.postgresql.org/docs/current/libpq-pgpass.html>.

use zklb_protocols::database::Blob;

/// The database, the user and the password of each line whose host is `service` or a wildcard. The port is ignored.
pub(super) fn lines<'a>(text: &'a str, service: &'a str) -> impl Iterator<Item = [String; 3]> + 'a {
    text.lines().filter(|line| !line.starts_with('#')).filter_map(move |line| {
        let [host, _, database, user, password] = fields(line).try_into().ok()?;
        (host == "*" || host == service).then_some([database, user, password])
    })
}

/// The password on the first line that applies.
pub(super) fn find(text: &str, service: &str, database: &[u8], user: &[u8]) -> Option<Blob> {
    let fits = |field: &str, value: &[u8]| field == "*" || field.as_bytes() == value;
    let mut lines = lines(text, service);
    let [.., password] = lines.find(|line| fits(&line[0], database) && fits(&line[1], user))?;
    Some(Blob(password.into()))
}

/// The first five fields of `line`, without their escapes.
fn fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.into_iter().chain([field]).take(5).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_for_the_service_the_database_and_the_user_counts() {
        let text = "# *:*:*:*:comment\nother:*:*:app:1\n*:*:shop:app:a\\:b\\\\\r\ndb:5432:*:app:2\nbroken\n";
        let password =
            |database: &str, user: &str| find(text, "db", database.as_bytes(), user.as_bytes());
        assert_eq!(password("shop", "app"), Some(Blob(br"a:b\".into())));
        assert_eq!(password("blog", "app"), Some(Blob(b"2".into())));
        assert_eq!(password("shop", "admin"), None);
    }
}
