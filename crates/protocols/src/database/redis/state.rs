//! The state that a connection's accepted commands have left in it.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use super::Login;
use super::commands::Kind;
use super::journal::{Command, LONGEST_COMMAND};
use super::resp::{Arguments, encode, is_error};
use super::scripts::Scripts;
use crate::database::error::excerpt;
use crate::database::{Blob, Pin};

/// The most cursors, and the most scripts, that are remembered of one connection.
const MOST_ITEMS: usize = 256;
/// A longer setting is not carried.
const LONGEST_SETTING: usize = 4096;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct State {
    /// The AUTH command of its user.
    login: Option<Blob>,
    /// The latest command for each setting, under that setting's name.
    settings: Vec<(String, Blob)>,
    /// The digests of the scripts that it has loaded, run or found to exist.
    pub(super) scripts: Vec<String>,
    /// A hash of each cursor that it has been given and has not used.
    cursors: Vec<u64>,
    transaction: Option<Box<Transaction>>,
    is_watching: bool,
    is_tracking: bool,
    /// Whether it has run anything but commands about the connection itself.
    pub(super) has_seen_data: bool,
    /// Set for good once it may have state that is not known.
    pin: Option<Pin>,
}

/// MULTI, and the commands that have been queued since.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
struct Transaction {
    commands: Blob,
    count: usize,
    /// Set once one of them has failed, or has not been kept.
    is_incomplete: bool,
}

impl State {
    pub(super) fn login(&self) -> Login {
        Login(self.login.clone())
    }

    pub(super) fn pin(&self) -> Option<Pin> {
        match self.pin.clone() {
            None if self.is_tracking => Some(Pin::Tracking),
            None if !self.cursors.is_empty() => Some(Pin::Cursor),
            pin => pin,
        }
    }

    pub(super) fn is_in_multi(&self) -> bool {
        self.transaction.is_some()
    }

    pub(super) fn is_in_transaction(&self) -> bool {
        self.is_in_multi() || self.is_watching
    }

    /// Whether all of it could be made again, an open MULTI too.
    pub(super) fn can_be_retried(&self) -> bool {
        self.pin().is_none()
            && !self.is_watching
            && self.transaction.as_ref().is_none_or(|it| !it.is_incomplete)
    }

    /// The commands that make it again after the login, and their number.
    pub(super) fn replay(&self) -> (Vec<u8>, usize) {
        let mut commands =
            Vec::from_iter(self.settings.iter().flat_map(|(_, it)| it.iter().copied()));
        let mut count = self.settings.len();
        if let Some(transaction) = &self.transaction {
            commands.extend_from_slice(&transaction.commands);
            count += transaction.count;
        }
        (commands, count)
    }

    /// Takes in `command`, whose `reply` begins with these bytes.
    pub(super) fn apply(&mut self, command: Command<'_>, reply: &[u8], scripts: &Scripts) {
        use Kind::{Auth, Discard, Exec, Hello, Multi, Ping, Reset, Setting, Unwatch, Watch};
        let Command { kind, bytes } = command;
        let has_failed = is_error(reply);
        self.has_seen_data |= !matches!(kind, Ping | Auth | Hello | Setting | Reset);
        if kind.is_stateless() && !self.is_in_multi() {
            return;
        }
        let arguments = Vec::from_iter(Arguments::of(bytes).into_iter().flatten().take(8));
        let is_queued = self.is_in_multi() && !matches!(kind, Exec | Discard | Reset);
        match kind {
            Multi if !has_failed => self.transaction = Some(Box::default()),
            // A malformed EXEC also ends its transaction.
            Exec if self.is_in_multi() => self.end_transaction(),
            Exec if reply.starts_with(b"-EXECABORT") => self.is_watching = false,
            // HELLO can fail after its login has succeeded.
            Hello
                if reply.starts_with(b"-ERR")
                    && !reply.starts_with(b"-ERR unknown")
                    && arguments.len() > 4 =>
            {
                self.note_unknown(&arguments[..1]);
            }
            Kind::Eval | Kind::EvalSha | Kind::Script => {
                self.note_script(command, &arguments, reply, scripts);
            }
            Kind::Unknown | Kind::Client if was_not_run(reply) => {}
            Kind::Unknown => self.note_unknown(&arguments[..arguments.len().min(1)]),
            _ if has_failed || kind.is_stateless() => {}
            // Whether a queued command succeeds does not show.
            _ if is_queued && kind != Unwatch => {
                self.note_unknown(&[b"MULTI around a command that leaves state"])
            }
            Discard => self.end_transaction(),
            Watch => self.is_watching = true,
            Unwatch => self.is_watching &= is_queued,
            Reset => self.reset(),
            Auth | Hello | Setting if bytes.len() > LONGEST_SETTING => {
                self.pin = Some(Pin::TooLarge)
            }
            Auth => self.login = Some(bytes.into()),
            Hello => self.note_hello(&arguments),
            Setting => self.set(&arguments),
            Kind::Scan => self.note_scan(&arguments, 1, reply),
            Kind::KeyScan => self.note_scan(&arguments, 2, reply),
            _ => self.note_client_command(&arguments),
        }
        if let Some(transaction) = &mut self.transaction {
            transaction.is_incomplete |=
                has_failed || !command.is_whole() || transaction.commands.len() > LONGEST_COMMAND;
            if !transaction.is_incomplete {
                transaction.commands.extend_from_slice(bytes);
                transaction.count += 1;
            }
        }
    }

    fn end_transaction(&mut self) {
        self.transaction = None;
        self.is_watching = false;
    }

    /// Cursors and scripts are the client's and the server's, and so outlast RESET. So do the library's name and
    /// version.
    fn reset(&mut self) {
        self.end_transaction();
        self.is_tracking = false;
        self.login = None;
        self.settings.retain(|(name, _)| name.starts_with("client setinfo"));
    }

    fn set(&mut self, arguments: &[&[u8]]) {
        let words = &arguments[..arguments.len().saturating_sub(1)];
        let name = String::from_utf8_lossy(&words.join(&b' ')).to_ascii_lowercase();
        self.settings.retain(|(other, _)| *other != name);
        self.settings.push((name, Blob(encode(arguments))));
    }

    fn note_hello(&mut self, arguments: &[&[u8]]) {
        let Some((version, mut options)) = arguments.split_at_checked(2) else { return };
        self.set(version);
        loop {
            options = match options {
                [] if arguments.len() < 8 => return,
                [option, user, password, rest @ ..] if option.eq_ignore_ascii_case(b"auth") => {
                    self.login = Some(Blob(encode(&[b"AUTH", user, password])));
                    rest
                }
                [option, name, rest @ ..] if option.eq_ignore_ascii_case(b"setname") => {
                    self.set(&[b"CLIENT", b"SETNAME", name]);
                    rest
                }
                _ => return self.note_unknown(&arguments[..1]),
            };
        }
    }

    /// `at` is the place of the cursor among the arguments.
    fn note_scan(&mut self, arguments: &[&[u8]], at: usize, reply: &[u8]) {
        let next = Arguments::of(reply).and_then(|mut elements| elements.next());
        let (Some(used), Some(next)) = (arguments.get(at), next) else {
            return self.pin = Some(Pin::Cursor);
        };
        let identify = |cursor: &[u8]| {
            let mut hash = Xxh3Default::new();
            arguments[1..at].iter().chain([&cursor]).for_each(|part| hash.update(part));
            hash.digest()
        };
        if let Some(index) = self.cursors.iter().position(|it| *it == identify(used)) {
            self.cursors.swap_remove(index);
        }
        match next {
            b"0" => {}
            _ if self.cursors.len() < MOST_ITEMS => self.cursors.push(identify(next)),
            _ => self.pin = Some(Pin::Cursor),
        }
    }

    fn note_script(
        &mut self,
        command: Command<'_>,
        arguments: &[&[u8]],
        reply: &[u8],
        scripts: &Scripts,
    ) {
        let is = |word: &[u8], name: &[u8]| word.eq_ignore_ascii_case(name);
        let digest = match (command.kind, arguments) {
            _ if was_not_run(reply) || reply.starts_with(b"-ERR Error compiling") => return,
            (Kind::Eval, [_, text, ..]) => scripts.insert(text),
            (Kind::EvalSha, [_, digest, ..]) => return self.rely_on(digest),
            (Kind::Script, [_, action, text]) if is(action, b"load") => scripts.insert(text),
            (Kind::Script, _) if is_error(reply) => return,
            (Kind::Script, [_, action, ..]) if is(action, b"exists") => {
                let mut answers = reply.split(|byte| *byte == b'\n').skip(1);
                let asked = Arguments::of(command.bytes).into_iter().flatten().skip(2);
                return asked
                    .filter(|_| answers.next() != Some(b":0\r"))
                    .for_each(|digest| self.rely_on(digest));
            }
            (Kind::Script, [_, action, ..]) if is(action, b"flush") => return self.scripts.clear(),
            (Kind::Script, [_, action, ..]) if is(action, b"debug") => {
                return self.note_unknown(&arguments[..2]);
            }
            _ => return,
        };
        self.rely_on(digest.as_bytes());
    }

    /// Takes in that the client may expect any server to have the script with this `digest`.
    pub(super) fn rely_on(&mut self, digest: &[u8]) {
        let digest = excerpt(digest).to_ascii_lowercase();
        match self.scripts.contains(&digest) {
            true => {}
            false if self.scripts.len() < MOST_ITEMS => self.scripts.push(digest),
            false => self.pin = Some(Pin::TooLarge),
        }
    }

    fn note_client_command(&mut self, arguments: &[&[u8]]) {
        match arguments {
            [_, action, switch, ..] if action.eq_ignore_ascii_case(b"tracking") => {
                self.is_tracking = switch.eq_ignore_ascii_case(b"on");
            }
            _ => self.note_unknown(&arguments[..arguments.len().min(2)]),
        }
    }

    fn note_unknown(&mut self, words: &[&[u8]]) {
        self.pin.get_or_insert_with(|| Pin::Used(excerpt(&words.join(&b' '))));
    }
}

/// Whether the server has turned a command down before it began to run it.
fn was_not_run(reply: &[u8]) -> bool {
    const REFUSALS: [&[u8]; 6] = [
        b"-ERR unknown",
        b"-ERR Unknown",
        b"-ERR wrong number",
        b"-NOAUTH",
        b"-NOPERM",
        b"-NOSCRIPT",
    ];
    REFUSALS.iter().any(|refusal| reply.starts_with(refusal))
}
