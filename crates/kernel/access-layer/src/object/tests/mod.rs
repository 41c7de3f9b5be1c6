//! Planted faults, which the tree's checks of its invariants must catch.

use complib_kmode::Passive;
use complib_kmode::host::passive;
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use verbs::Status;

use super::instance::Owner;
use super::{Body, Kind, Object, ObjectType, Quotas, Ref, Usage, Users};
use crate::Config;

/// Runs its `fault` when it is released, which is after its dependants have ended.
struct Node {
    users: Users,
    usage: SpinLock<Option<Usage>>,
    fault: fn(&Node, &Ref<Node>),
    this: Ref<Node>,
}

impl Body for Node {
    fn users(&self) -> Option<&Users> {
        Some(&self.users)
    }

    fn release(&self, _: Passive) {
        (self.fault)(self, &self.this);
    }
}

impl Kind for Node {
    const TYPE: ObjectType = ObjectType::Pd;
    const INVALID: Status = Status::InvalidPdHandle;
    const QUOTA: u32 = 8;
    const HAS_CHILDREN: bool = true;
}

fn node(fault: fn(&Node, &Ref<Node>)) -> Ref<Node> {
    let owner: Arc<Owner> = Owner::try_new(Quotas::try_new(&Config::default()).unwrap()).unwrap();
    let body = |this: &Ref<Node>| {
        Ok(Node { users: Users::try_new()?, usage: SpinLock::new(None), fault, this: this.clone() })
    };
    Object::create(&owner, None, body).unwrap()
}

fn sound() -> Ref<Node> {
    node(|_, _| {})
}

#[test]
#[should_panic(expected = "outlives its parent")]
fn a_child_that_appears_during_a_destroy_is_caught() {
    node(|_, this| Object::link(&sound().object, &this.object)).discard(passive());
}

#[test]
#[should_panic(expected = "outlives what it uses")]
fn a_user_that_appears_during_a_destroy_is_caught() {
    let add_user = |body: &Node, _: &Ref<Node>| {
        let usage = body.users.add(&sound()).unwrap();
        body.usage.with(|slot| *slot = Some(usage));
    };
    node(add_user).discard(passive());
}

#[test]
#[should_panic(expected = "cannot join its parent")]
fn a_second_parent_is_caught() {
    let child = sound();
    Object::link(&child.object, &sound().object);
    Object::link(&child.object, &sound().object);
}

#[test]
#[should_panic(expected = "is in use")]
fn a_handle_that_is_published_twice_is_caught() {
    let object = sound();
    object.owner.restore(object.object.clone());
}

#[test]
#[should_panic(expected = "is freed while it leads to an object")]
fn a_handle_that_is_freed_too_early_is_caught() {
    let object = sound();
    object.owner.retire(object.handle());
}

#[test]
#[should_panic(expected = "that was not counted")]
fn a_handle_that_is_freed_twice_is_caught() {
    let object = sound();
    object.discard(passive());
    object.owner.retire(object.handle());
}
