//! Routes each HTTP method and path to its handler.

use hyper::Method;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;

use super::description::{self, Description, DescriptionContext};
use super::{rule, xml};
use crate::auth::Rights;
use crate::error::{ALREADY_EXISTS, ARGUMENT, INTERNAL, Result, ServiceError, UNAUTHORIZED};
use crate::namespace::{Entity, EntityKind};
use crate::service::Service;

const API_VERSIONS: [&str; 3] = ["2017-04", "2021-05", "2024-05"];
const PAGE_SIZE: usize = 100;

/// A status code and a document.
type Reply = Result<(u16, String)>;

struct RequestContext<'a> {
    service: &'a mut Service,
    head: &'a Parts,
    body: &'a str,
    /// The path in its original case.
    path: &'a str,
    /// The path in lower case.
    key: &'a str,
}

pub fn route(service: &mut Service, head: &Parts, body: &str) -> Reply {
    let path = percent_decode_str(head.uri.path()).decode_utf8_lossy();
    let path = path.trim_matches('/');
    let key = &path.to_ascii_lowercase();
    let mut call = RequestContext { service, head, body, path, key };
    call.authorize("Authorization", key)?;
    call.service.check_throttle()?;
    let known = call.query("api-version").is_some_and(|version| API_VERSIONS.contains(&&*version));
    ARGUMENT.ensure(known, "The api-version is missing or not supported.")?;

    let segments: Vec<_> = key.split('/').collect();
    let parent = |levels| segments[..segments.len() - levels].join("/");
    match (&head.method, &segments[..]) {
        (&Method::GET, ["$resources", "queues"]) => {
            call.list_entities("Queues", EntityKind::Queue, "")
        }
        (&Method::GET, ["$resources", "topics"]) => {
            call.list_entities("Topics", EntityKind::Topic, "")
        }
        (&Method::GET, [_, .., "subscriptions"]) => {
            call.service.namespace.entity(&parent(1))?;
            call.list_entities("Subscriptions", EntityKind::Subscription, &format!("{key}/"))
        }
        (&Method::GET, [_, .., "subscriptions", _, "rules"]) => call.list_rules(&parent(1)),
        (_, [_, .., "subscriptions", _, "rules", name]) => call.handle_rule(&parent(2), name),
        (_, [_, .., "subscriptions", _]) => call.handle_entity(true),
        _ if segments[1..].contains(&"subscriptions") || key.starts_with('$') => {
            Err(unsupported_method())
        }
        _ => call.handle_entity(false),
    }
}

fn unsupported_method() -> ServiceError {
    ARGUMENT.error("The method is not supported at this path.")
}

impl RequestContext<'_> {
    fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    fn host(&self) -> &str {
        self.header("Host").unwrap_or_default()
    }

    fn query(&self, name: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.head.uri.query()?.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    fn url(&self, path: &str) -> String {
        let version = self.query("api-version").unwrap_or_default();
        format!("https://{}/{path}?api-version={version}", self.host())
    }

    fn max_kilobytes(&self) -> usize {
        self.service.config.max_message_size / 1024
    }

    fn authorize(&self, header: &str, key: &str) -> Result<()> {
        let token = self.header(header).and_then(|value| match value.strip_prefix("Bearer ") {
            None => value.starts_with("SharedAccessSignature ").then_some(value),
            bearer => bearer,
        });
        let missing = || UNAUTHORIZED.error(format!("MissingToken: {header} has no token."));
        let audience = format!("{}/{key}", self.host());
        let (_, claim) = self.service.authority.verify(token.ok_or_else(missing)?, &audience)?;
        claim.require(Rights::MANAGE)
    }

    /// Whether a PUT is an update. Fails unless its `Content-Type` is ATOM.
    fn is_update(&self) -> Result<bool> {
        let atom = self
            .header("Content-Type")
            .is_some_and(|value| value.starts_with("application/atom+xml"));
        ARGUMENT.ensure(atom, "The Content-Type must be application/atom+xml.")?;
        Ok(self.header("If-Match").is_some())
    }

    fn describe(&self, entity: &Entity) -> String {
        let context = DescriptionContext {
            url: self.url(&entity.key),
            host: self.host(),
            subscriptions: self.service.namespace.subscriptions(&entity.key).len(),
            max_kilobytes: self.max_kilobytes(),
            has_counts: !self.service.omitting_counts,
        };
        description::write(entity, &context)
    }

    fn handle_entity(&mut self, is_subscription: bool) -> Reply {
        match self.head.method {
            Method::GET => match self.service.namespace.entity(self.key) {
                Ok(entity) => Ok((200, self.describe(entity))),
                Err(error) if is_subscription => Err(error),
                // For a queue or topic that does not exist, the service does not answer 404.
                Err(_) => Ok((200, xml::feed("Publicly Listed Services", &[], ""))),
            },
            Method::PUT => self.put_entity(is_subscription),
            Method::DELETE => {
                INTERNAL.ensure(!self.service.failing_deletions, "The deletion has failed.")?;
                self.service.namespace.delete(self.key).map(|()| (200, String::new()))
            }
            _ => Err(unsupported_method()),
        }
    }

    fn put_entity(&mut self, is_subscription: bool) -> Reply {
        let (is_update, document) = (self.is_update()?, xml::parse(self.body)?);
        let Description { kind, settings, default_rule } =
            description::read(xml::content(&document)?, self.max_kilobytes())?;
        let matches_path = is_subscription == (kind == EntityKind::Subscription);
        ARGUMENT
            .ensure(matches_path, "The description is of another kind of entity than the path.")?;
        for (header, target) in [
            ("ServiceBusSupplementaryAuthorization", &settings.forward_to),
            ("ServiceBusDlqSupplementaryAuthorization", &settings.forward_dead_letters_to),
        ] {
            target.iter().try_for_each(|target| self.authorize(header, target))?;
        }
        let namespace = &mut self.service.namespace;
        if is_update {
            namespace.update(self.key, kind, settings)?;
        } else {
            let entity = namespace.create(self.path, kind, settings)?;
            if is_subscription {
                let rule = default_rule.unwrap_or_else(rule::build_default_rule);
                entity.rules.insert(rule.name.to_ascii_lowercase(), rule);
            }
        }
        let entry = self.describe(self.service.namespace.entity(self.key)?);
        Ok((if is_update { 200 } else { 201 }, entry))
    }

    fn handle_rule(&mut self, subscription: &str, name: &str) -> Reply {
        let url = self.url(self.key);
        let is_update = self.head.method == Method::PUT && self.is_update()?;
        let rules = &mut self.service.namespace.entity_mut(subscription)?.rules;
        match (&self.head.method, rules.get(name)) {
            (&Method::GET, Some(rule)) => Ok((200, rule::write(rule, &url))),
            (&Method::DELETE, Some(_)) => {
                rules.remove(name);
                Ok((200, String::new()))
            }
            (&Method::PUT, Some(_)) if !is_update => {
                Err(ALREADY_EXISTS.error(format!("The rule '{name}' already exists.")))
            }
            (&Method::PUT, existing) if is_update == existing.is_some() => {
                let document = xml::parse(self.body)?;
                let rule = rule::read(xml::content(&document)?, self.path.rsplit('/').next())?;
                let entry = rule::write(&rule, &url);
                rules.insert(name.to_owned(), rule);
                Ok((if is_update { 200 } else { 201 }, entry))
            }
            (_, None) => Err(ServiceError::entity_not_found(self.key)),
            (_, Some(_)) => Err(unsupported_method()),
        }
    }

    fn list_entities(&self, title: &str, kind: EntityKind, prefix: &str) -> Reply {
        let entities =
            self.service.namespace.list_by_prefix(prefix).filter(|entity| entity.kind == kind);
        self.write_page(title, entities, |entity| self.describe(entity))
    }

    fn list_rules(&self, subscription: &str) -> Reply {
        let rules = self.service.namespace.entity(subscription)?.rules.values();
        let url = |name| self.url(&format!("{}/{name}", self.key));
        self.write_page("Rules", rules, |rule| rule::write(rule, &url(&rule.name)))
    }

    fn write_page<T>(
        &self,
        title: &str,
        items: impl Iterator<Item = T>,
        write: impl Fn(T) -> String,
    ) -> Reply {
        let number = |name, default| match self.query(name) {
            Some(text) => text
                .parse::<u32>()
                .map(|number| number as usize)
                .map_err(|_| xml::invalid_value(name, "a number")),
            None => Ok(default),
        };
        let (skip, top) = (number("$skip", 0)?, number("$top", PAGE_SIZE)?.min(PAGE_SIZE));
        let entries: Vec<_> = items.skip(skip).take(top).map(write).collect();
        let url = |skip| format!("{}&%24skip={skip}&%24top={top}", self.url(self.path));
        let mut links = vec![("self", url(skip))];
        if top > 0 && entries.len() == top {
            links.push(("next", url(skip + top)));
        }
        Ok((200, xml::feed(title, &links, &entries.concat())))
    }
}
