//! What happens to objects behind Tender's back.

use parking_lot::Mutex;
use tender_storage::Store;

use crate::model::Model;
use crate::tier::ARCHIVED;
use crate::world::World;

/// One of the keys at home or in the folder tier.
fn any_key(world: &World, is_it: impl Fn(&str) -> bool) -> Option<String> {
    let mut keys = Vec::new();
    for folder in ["objects/", "tiers//cool/"] {
        world.memory.list(folder, "", &mut |object| keys.push(object.key)).unwrap();
    }
    keys.retain(|key| is_it(key));
    keys.get(world.below(keys.len().max(1) as u64) as usize).cloned()
}

fn flip_a_bit(world: &World, key: &str) {
    let mut bytes = world.memory.get(key).unwrap().to_vec();
    let at = world.below(bytes.len() as u64);
    bytes[at as usize] ^= 1;
    world.memory.put(key, vec![bytes.into()]).unwrap();
}

fn parity_of(pack: &str) -> String {
    pack.replace(".pack", ".parity")
}

/// Flips a bit in a pack, or in parity, such that nothing need be lost. Returns whether it did.
pub(crate) fn rot(world: &World, model: &Mutex<Model>) -> bool {
    let has_twin = |key: &str| {
        let twins = [parity_of(key), format!("{key}.mirror")];
        key.ends_with(".pack") && twins.iter().any(|twin| world.memory.get(twin).is_ok())
    };
    let Some(pack) =
        any_key(world, has_twin).filter(|pack| model.lock().rotted.insert(pack.clone()))
    else {
        return false;
    };
    let parity = world.memory.get(&parity_of(&pack)).ok();
    if parity.is_some() && world.below(4) == 0 {
        flip_a_bit(world, &parity_of(&pack));
        return true;
    }
    flip_a_bit(world, &pack);
    // Rot moves no time, so the pack must not look newer than its parity.
    parity
        .into_iter()
        .for_each(|parity| world.memory.put(&parity_of(&pack), vec![parity]).unwrap());
    true
}

/// Deletes, archives or ruins an object that a shelf names. Returns what it did.
pub(crate) fn sabotage(
    world: &World,
    model: &Mutex<Model>,
    named: &[String],
) -> Option<&'static str> {
    let (memory, kind) = (&world.memory, world.below(8));
    let ending = if kind == 0 { ".meta" } else { ".pack" };
    let key =
        any_key(world, |key| key.ends_with(ending) && named.iter().any(|own| key.ends_with(own)))?;
    model.lock().note_sabotage();
    if (1..4).contains(&kind) {
        memory.put(&format!("{ARCHIVED}{key}"), Vec::new()).unwrap();
        return Some("pack archived");
    }
    for twin in [parity_of(&key), format!("{key}.mirror")].iter().filter(|twin| **twin != key) {
        // Pages rely on their mirror, and no pack was ever written without one.
        if kind != 4 || twin.ends_with(".parity") {
            memory.delete(twin).unwrap();
        }
    }
    if kind == 4 {
        flip_a_bit(world, &key);
        return Some("rot without parity");
    }
    memory.delete(&key).unwrap();
    Some(if kind == 0 { "table deleted" } else { "pack deleted" })
}
