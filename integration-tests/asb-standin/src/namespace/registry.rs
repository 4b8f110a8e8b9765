//! The set of entities: lookup, creation, update and deletion.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use super::{Entity, EntityKind, Node, Queue, Settings};
use crate::clock::{self, Millis};
use crate::error::{ALREADY_EXISTS, ARGUMENT, Result, ServiceError};

#[derive(Default)]
pub struct Namespace {
    pub(super) entities: BTreeMap<Arc<str>, Entity>,
    /// The queues that may have a new message for a receiver.
    pub(super) changed_nodes: HashSet<Node>,
    /// The queues that may have a pending timer.
    pub(super) nodes_with_timers: HashSet<Node>,
    pub(super) forwarding_dead_letter: bool,
    pub max_lock_duration: Option<Millis>,
    pub max_auto_delete_idle: Option<Millis>,
    pub keeps_orphaned_locks: bool,
}

impl Namespace {
    pub fn entity(&self, key: &str) -> Result<&Entity> {
        self.entities.get(key).ok_or_else(|| ServiceError::entity_not_found(key))
    }

    pub fn entity_mut(&mut self, key: &str) -> Result<&mut Entity> {
        self.entities.get_mut(key).ok_or_else(|| ServiceError::entity_not_found(key))
    }

    pub fn queue(&self, node: &Node) -> Result<&Queue> {
        Ok(&self.entity(&node.key)?.queues[node.sub_queue as usize])
    }

    /// Returns a queue for modification, and marks it for the next dispatch and timer check.
    pub fn queue_mut(&mut self, node: &Node) -> Result<&mut Queue> {
        self.mark_changed(node);
        Ok(&mut self.entity_mut(&node.key)?.queues[node.sub_queue as usize])
    }

    pub fn mark_changed(&mut self, node: &Node) {
        self.changed_nodes.insert(node.clone());
    }

    pub fn take_changed(&mut self) -> HashSet<Node> {
        self.nodes_with_timers.extend(self.changed_nodes.iter().cloned());
        std::mem::take(&mut self.changed_nodes)
    }

    /// The entities whose key starts with `prefix`, in order.
    pub fn list_by_prefix<'a>(&'a self, prefix: &str) -> impl Iterator<Item = &'a Entity> {
        let from = self.entities.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.map(|(_, entity)| entity).take_while(move |entity| entity.key.starts_with(prefix))
    }

    pub fn subscriptions(&self, topic: &str) -> Vec<&Entity> {
        self.list_by_prefix(&format!("{topic}/subscriptions/")).collect()
    }

    /// Updates the access time of an entity, and of its topic if it is a subscription.
    pub fn touch(&mut self, key: &str) {
        for key in [Some(key), topic_of(key)].into_iter().flatten() {
            if let Some(entity) = self.entities.get_mut(key) {
                entity.accessed = clock::now();
            }
        }
    }

    pub fn create(
        &mut self,
        path: &str,
        kind: EntityKind,
        settings: Settings,
    ) -> Result<&mut Entity> {
        let entity = Entity::new(path, kind, settings)?;
        if let Some(topic) = topic_of(&entity.key)
            && self.entity(topic)?.kind != EntityKind::Topic
        {
            return Err(ServiceError::entity_not_found(topic));
        }
        if self.entities.contains_key(&entity.key) {
            let text = format!("The messaging entity '{path}' already exists.");
            return Err(ALREADY_EXISTS.error(text));
        }
        self.check_forwarding(&entity.key, &entity.settings)?;
        Ok(self.entities.entry(entity.key.clone()).or_insert(entity))
    }

    pub fn update(&mut self, key: &str, kind: EntityKind, settings: Settings) -> Result<()> {
        self.check_forwarding(key, &settings)?;
        let entity = self.entity_mut(key)?;
        let immutable_settings = |settings: &Settings| {
            (settings.requires_session, settings.detects_duplicates, settings.partitioned)
        };
        ARGUMENT.ensure(
            entity.kind == kind
                && immutable_settings(&entity.settings) == immutable_settings(&settings),
            "The kind of an entity, RequiresSession, RequiresDuplicateDetection and \
             EnablePartitioning cannot be changed.",
        )?;
        entity.settings = settings;
        entity.updated = clock::now();
        let node = Node::main(&entity.key);
        self.forward_waiting(&node)
    }

    pub fn delete(&mut self, key: &str) -> Result<()> {
        self.entities.remove(key).ok_or_else(|| ServiceError::entity_not_found(key))?;
        self.entities.retain(|other, _| topic_of(other) != Some(key));
        Ok(())
    }

    fn check_forwarding(&self, key: &str, settings: &Settings) -> Result<()> {
        ARGUMENT.ensure(
            !(settings.requires_session && settings.forward_to.is_some()),
            "An entity that requires sessions cannot forward.",
        )?;
        for target in [&settings.forward_to, &settings.forward_dead_letters_to] {
            let Some(target) = target else { continue };
            ARGUMENT.ensure(target != key, "An entity cannot forward to itself.")?;
            let kind = self.entity(target)?.kind;
            ARGUMENT.ensure(kind != EntityKind::Subscription, "Forward to a queue or a topic.")?;
        }
        Ok(())
    }
}

fn topic_of(key: &str) -> Option<&str> {
    key.split_once("/subscriptions/").map(|(topic, _)| topic)
}
