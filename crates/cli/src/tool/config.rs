//! `zklb config`: a service's live settings.

use std::cell::Cell;

use anyhow::{Context, anyhow, bail};
use serde_json::json;
use zklb_log::warn;
use zklb_registry::{
    Address, Document, Draft, Error, Folder, Key, Registry, SettingsError, Snapshot, Store,
};

use crate::config::shared::Output;
use crate::config::zookeeper::ServiceConfig;
use crate::process::exit::BAD_COMMAND_LINE;
use crate::process::signals;
use crate::process::terminal::{escape_controls, json_line, print_line};
use crate::tool::target::Target;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Prints the settings, or the value of one
    #[command(after_help = keys())]
    Get {
        /// The setting [default: all that are set]
        key: Option<Key>,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        scope: Scope,
    },
    /// Changes settings, all at once
    #[command(after_help = keys(), allow_negative_numbers = true)]
    Set {
        /// Each setting and its value; a space does as well as "="
        #[arg(required = true, value_name = "KEY=VALUE")]
        words: Vec<String>,
        #[command(flatten)]
        scope: Scope,
    },
    /// Removes settings, so that the flags apply again
    #[command(after_help = keys())]
    Unset {
        /// The settings
        #[arg(required = true, value_name = "KEY")]
        names: Vec<String>,
        #[command(flatten)]
        scope: Scope,
    },
    /// Removes every setting, even from a damaged document, and prints what was there
    Reset(ServiceConfig),
    /// Prints the settings now and at each change, until Ctrl-C
    Watch {
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        service: ServiceConfig,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Scope {
    /// One server, by host:port or id, rather than the whole service
    #[arg(long, env = "ZKLB_SERVER", value_parser = Target::parse)]
    server: Option<Target>,

    #[command(flatten)]
    service: ServiceConfig,
}

fn keys() -> String {
    let lines = Key::ALL.iter().map(|key| format!("\n  {:21}{}", key.name(), key.about()));
    format!("Settings:{}", String::from_iter(lines))
}

pub(crate) async fn run(command: Command) -> anyhow::Result<()> {
    let whole_service = |service| Scope { server: None, service };
    match command {
        Command::Get { key, output, scope } => {
            scope
                .with_store(async |store, server| get(&store.read().await?, server, key, output))
                .await
        }
        Command::Set { words, scope } => {
            let pairs = pairs(&words, scope.server.is_some()).context(BAD_COMMAND_LINE)?;
            scope
                .with_store(async |store, server| {
                    let set = |draft: &mut Draft| {
                        pairs.iter().try_for_each(|(key, text)| draft.set(server, *key, text))
                    };
                    show_edited(&store.edit(set).await?)
                })
                .await
        }
        Command::Unset { names, scope } => {
            scope.with_store(async |store, server| unset(store, server, &names).await).await
        }
        Command::Reset(service) => {
            whole_service(service)
                .with_store(async |store, _| {
                    Ok(print_line(escape_controls(&store.reset().await?, &['\n', '\t']))?)
                })
                .await
        }
        Command::Watch { output, service } => {
            whole_service(service).with_store(async |store, _| watch(store, output).await).await
        }
    }
}

impl Scope {
    async fn with_store(
        self,
        act: impl AsyncFnOnce(&Store, Option<&Address>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let registry = Registry::open(self.service.load()?);
        let outcome = async {
            let listed = Folder::new(&registry).read().await?;
            let service = registry.service().name();
            if listed.entries().is_empty() {
                warn!("no server of {service:?} is registered now");
            }
            let server = match self.server {
                Some(target) => Some(address_of(target, &listed, service).await?),
                None => None,
            };
            act(&Store::new(&registry), server.as_ref()).await
        };
        let outcome = outcome.await;
        registry.close().await;
        outcome.map_err(|error| match error.downcast_ref() {
            Some(Error::Settings { cause: SettingsError::Malformed(_), .. }) => {
                anyhow!(r#"{error}; "zklb config reset" prints what is stored, and starts over"#)
            }
            Some(Error::Settings { .. }) => {
                anyhow!(
                    r#"{error}; set or unset what is wrong, or start over with "zklb config reset""#
                )
            }
            _ => error,
        })
    }
}

/// A server's settings are stored under its address, so that they outlast a restart and can be set before it starts.
async fn address_of(target: Target, listed: &Snapshot, service: &str) -> anyhow::Result<Address> {
    if let Target::Address(address) = &target
        && target.find(listed).await?.is_none()
    {
        warn!("no server advertises {address} now");
        return Ok(address.clone());
    }
    Ok(target.require(listed, service).await?.record.address.clone())
}

/// Reads `KEY=VALUE` and `KEY VALUE`, and checks each before ZooKeeper is asked.
fn pairs(words: &[String], for_one_server: bool) -> anyhow::Result<Vec<(Key, &str)>> {
    let some_server = for_one_server.then(|| "server:1".parse()).transpose()?;
    let mut words = words.iter().filter(|word| *word != "=");
    let mut pairs = Vec::new();
    while let Some(word) = words.next() {
        let (name, text) =
            word.split_once('=').map_or((word.as_str(), None), |(name, text)| (name, Some(text)));
        let key: Key = name.parse()?;
        let text = text.or_else(|| words.next().map(String::as_str));
        let text = text.with_context(|| format!("{} needs a value", key.name()))?;
        Draft::default().set(some_server.as_ref(), key, text).map_err(|error| match error {
            SettingsError::Misplaced { .. } if for_one_server => {
                anyhow!("{error}; leave out --server")
            }
            SettingsError::Misplaced { .. } => {
                anyhow!("{error}; name it with --server")
            }
            error => error.into(),
        })?;
        pairs.push((key, text));
    }
    Ok(pairs)
}

/// Prints one setting, or all. For a `server`, its own value takes precedence over the service's.
fn get(
    document: &Document,
    server: Option<&Address>,
    key: Option<Key>,
    output: Output,
) -> anyhow::Result<()> {
    let Some(key) = key else {
        return server.map_or_else(
            || print_document(document, output),
            |server| print_document(&document.only(server), output),
        );
    };
    let applies = |(owner, name, _): &(Option<&Address>, &str, _)| {
        (owner.is_none() || *owner == server)
            && name.parse().is_ok_and(|other: Key| other.name() == key.name())
    };
    let found = document.draft().entries().filter(applies).last();
    let Some((.., value)) = found else {
        match server {
            Some(server) => bail!("{} is not set for {server}, so its flag applies", key.name()),
            None => bail!(
                "{} is not set for the whole service; --server shows one server's",
                key.name()
            ),
        }
    };
    Ok(print_line(if output.json {
        json_line(&value.parse().unwrap_or(json!(value)))?
    } else {
        value
    })?)
}

async fn unset(store: &Store, server: Option<&Address>, names: &[String]) -> anyhow::Result<()> {
    let absent = Cell::new(Vec::new());
    let remove = |draft: &mut Draft| {
        let missing = names.iter().filter(|name| !draft.unset(server, name));
        absent.set(missing.map(|name| name.parse::<Key>()).collect::<Result<_, _>>()?);
        Ok(())
    };
    let document = match store.edit(remove).await {
        Err(Error::Settings { cause: typo @ SettingsError::UnknownKey(_), .. }) => bail!(typo),
        outcome => outcome?,
    };
    for key in absent.take() {
        let scope = server.map_or("the whole service".into(), Address::to_string);
        warn!("{} was not set for {scope}", key.name());
    }
    show_edited(&document)
}

fn show_edited(document: &Document) -> anyhow::Result<()> {
    for fault in document.faults() {
        warn!("the settings are still bad: {fault}");
    }
    print_document(document, Output { json: false })
}

async fn watch(store: &Store, output: Output) -> anyhow::Result<()> {
    let mut settings = store.follow();
    let mut stop = Box::pin(signals::stop()?);
    loop {
        tokio::select! {
            () = &mut stop => return Ok(()),
            document = settings.next() => print_document(&document, output)?,
        }
    }
}

fn print_document(document: &Document, output: Output) -> anyhow::Result<()> {
    let version = document.version();
    let draft = document.draft();
    if output.json {
        return Ok(print_line(json_line(
            &json!({ "version": version, "settings": draft.to_json() }),
        )?)?);
    }
    let line = |(server, name, value): (Option<&Address>, &str, String)| {
        let server = server.map(|server| format!(" --server {server}")).unwrap_or_default();
        format!("\n  {}{server}", escape_controls(format!("{name}={value}").as_bytes(), &[]))
    };
    let lines = draft.entries().map(line).reduce(|all, line| all + &line);
    Ok(print_line(format_args!(
        "version {version}:{}",
        lines.as_deref().unwrap_or(" nothing is set")
    ))?)
}
