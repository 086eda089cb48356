//! The root's check: joins the members' contributions into a manifest, or says why they make no step.

use std::{collections::BTreeMap, sync::Arc};

use millpond_model::{
    Attrs, BlockMeta, ClientId, Missing, Original, RecordId, StepMeta, VariableMeta, byte_count, names,
    units::format_bytes,
};

use crate::{
    codec,
    manifest::{ENCODED_BYTES_MAX, Manifest},
    overlap,
    vote::{Body, Contribution, Declared, Form, Likeness, Piece, Pieces, VotedBlock},
};

/// What one rank wrote, outside any sub-transaction or in one. Parts come in rank order.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub rank: u32,
    pub client: ClientId,
    pub body: &'a Body,
}

impl Part<'_> {
    pub fn records(self) -> impl Iterator<Item = RecordId> {
        self.body.records.iter().map(move |&number| RecordId { client: self.client, number })
    }
}

/// A hash of each whole array, by its part's position and its own in that.
pub type Digests = BTreeMap<(usize, usize), u128>;

/// The copies of arrays that several parts put whole, as keys of [`Digests`].
pub fn repeats(parts: &[Part]) -> Vec<(usize, usize)> {
    let mut by_name = BTreeMap::<&str, Vec<_>>::new();
    for (at, part) in parts.iter().enumerate() {
        for (position, variable) in part.body.contribution.variables.iter().enumerate() {
            if variable.declared.form == Form::Whole {
                by_name.entry(&variable.name).or_default().push((at, position));
            }
        }
    }
    by_name.into_values().filter(|copies| copies.len() > 1).flatten().collect()
}

struct Gathered<'a> {
    declared: Declared,
    first_rank: u32,
    digest: Option<u128>,
    blocks: Vec<(Part<'a>, &'a VotedBlock)>,
    /// The first rank whose whole array differs from `first_rank`'s.
    differs: Option<u32>,
}

/// Each part has been checked alone. The error is the reason for the abort.
pub fn assemble(parts: &[Part], digests: &Digests, ranks: u32, missing: Missing) -> Result<Manifest, String> {
    let mut attrs = Attrs::new();
    let mut gathered = BTreeMap::<&str, Gathered>::new();
    for (at, &part @ Part { rank, body, .. }) in parts.iter().enumerate() {
        for (name, value) in &body.contribution.attrs {
            attrs.entry(name.clone()).or_insert_with(|| value.clone());
        }
        for (position, variable) in body.contribution.variables.iter().enumerate() {
            let digest = digests.get(&(at, position)).copied();
            let all = gathered.entry(&variable.name).or_insert_with(|| Gathered {
                declared: variable.declared.clone(),
                first_rank: rank,
                digest,
                blocks: vec![],
                differs: None,
            });
            all.declared.merge(&variable.declared).map_err(|(first, this)| {
                let (name, first_rank) = (&variable.name, all.first_rank);
                format!("ranks disagree about {name:?}: rank {first_rank} gives {first}, and rank {rank} gives {this}")
            })?;
            if digest != all.digest {
                all.differs.get_or_insert(rank);
            }
            all.blocks.extend(variable.blocks.iter().map(|block| (part, block)));
        }
    }

    let ids = gathered.values().flat_map(Gathered::stored).flat_map(|(part, block)| {
        block.pieces.iter().map(|piece| RecordId { client: part.client, number: piece.record })
    });
    let mut records: Vec<_> = ids.collect();
    records.sort_unstable();
    records.dedup();
    let (mut variables, mut pieces) = (Vec::new(), Vec::new());
    for (&name, all) in &gathered {
        if let Some(group) = names::groups_of(name).find(|group| gathered.contains_key(group)) {
            return Err(format!("{group:?} is a variable, and so cannot be the group that holds {name:?}"));
        }
        variables.push(lay_out(name, all, !missing.is_empty())?);
        let renumber = |client, piece: &Piece| {
            let position = records.binary_search(&RecordId { client, number: piece.record });
            Piece { record: position.expect("it was listed") as u64, ..*piece }
        };
        let mut own: Vec<Pieces> = (all.stored().iter())
            .map(|(part, block)| block.pieces.iter().map(|piece| renumber(part.client, piece)).collect())
            .collect();
        own.resize(all.blocks.len(), Pieces::new());
        pieces.push(own);
    }
    check_dimensions(&variables)?;
    check_size(Manifest {
        meta: Arc::new(StepMeta { ranks, attrs, variables, missing, original: None }),
        records,
        pieces,
        lives: 0,
        survey: Default::default(),
    })
}

/// Gives a forwarded step the ranks and blocks that its program wrote.
pub fn liken(mut manifest: Manifest, likeness: &Likeness) -> Result<Manifest, String> {
    let meta = Arc::make_mut(&mut manifest.meta);
    meta.ranks = likeness.ranks;
    meta.original =
        Some(Box::new(Original { store: likeness.delivery.store, blocks: likeness.blocks.clone() }));
    meta.check().map_err(|error| error.to_string()).and_then(|()| check_size(manifest))
}

fn check_size(manifest: Manifest) -> Result<Manifest, String> {
    match codec::len(&manifest) {
        ..=ENCODED_BYTES_MAX => Ok(manifest),
        bytes => Err(format!(
            "its ranks' names, boxes and attributes take {}, and the limit is {}; put fewer, larger blocks",
            format_bytes(bytes),
            format_bytes(ENCODED_BYTES_MAX)
        )),
    }
}

impl<'a> Gathered<'a> {
    /// One copy of a whole array is enough.
    fn stored(&self) -> &[(Part<'a>, &'a VotedBlock)] {
        if self.declared.form == Form::Whole { &self.blocks[..1] } else { &self.blocks }
    }
}

/// Holes are allowed in a step that is `lacking` parts.
fn lay_out(name: &str, all: &Gathered, lacking: bool) -> Result<VariableMeta, String> {
    let Declared { dtype, form, mut shape, dims, mut fill } = all.declared.clone();
    let mut blocks: Vec<_> = all
        .blocks
        .iter()
        .map(|(part, block)| BlockMeta { rank: part.rank, region: block.region.clone() })
        .collect();
    match form {
        Form::Appended => {
            for block in &mut blocks {
                block.region.start[0] = shape[0];
                shape[0] = shape[0].saturating_add(block.region.count[0]);
            }
            byte_count(dtype, &shape).map_err(|error| format!("{name:?} is too large: {error}"))?;
        }
        Form::Whole => {
            if let Some(twice) = blocks.windows(2).find(|pair| pair[0].rank == pair[1].rank) {
                return Err(format!("rank {} put all of {name:?} twice, which is an overlap", twice[0].rank));
            }
            if let Some(rank) = all.differs {
                return Err(format!(
                    "ranks {} and {rank} each put all of {name:?}, with different contents; \
                     give shape and start for a block of a larger array, or use append",
                    all.first_rank
                ));
            }
        }
        Form::Ranges => {}
        Form::Blocks => {
            if let Some((a, b)) = overlap::find(&blocks.iter().map(|block| &block.region).collect::<Vec<_>>())
            {
                let (a, b) = (&blocks[a], &blocks[b]);
                return Err(format!(
                    "blocks of {name:?} overlap: rank {}'s {} and rank {}'s {}",
                    a.rank, a.region, b.rank, b.region
                ));
            }
            let (all, written) =
                (shape.iter().product::<u64>(), blocks.iter().map(|b| b.region.elements()).sum::<u64>());
            if written < all && lacking {
                fill.get_or_insert_with(|| vec![0; dtype.size()]);
            } else if written < all && fill.is_none() {
                return Err(format!(
                    "{name:?} has a hole: no rank wrote {} of the {all} elements of its shape {shape:?}; \
                     give fill to allow holes",
                    all - written
                ));
            }
        }
    }
    let dims = dims.unwrap_or_else(|| VariableMeta::default_dims(name, shape.len()));
    Ok(VariableMeta { name: name.to_owned(), dtype, shape, dims, fill, blocks })
}

/// One dimension name has one length. Default names of variables in different groups may repeat.
fn check_dimensions(variables: &[VariableMeta]) -> Result<(), String> {
    let mut lengths = BTreeMap::new();
    for variable in variables {
        let (group, leaf) = variable.name.rsplit_once('/').unwrap_or(("", &variable.name));
        for (axis, (dim, &len)) in variable.dims.iter().zip(&variable.shape).enumerate() {
            let scope = if *dim == format!("{leaf}_{axis}") { None } else { Some(None) };
            for scope in [Some(Some(group)), scope].into_iter().flatten() {
                let (first, first_len) = *lengths.entry((scope, dim)).or_insert((&variable.name, len));
                if first_len != len {
                    let name = &variable.name;
                    return Err(format!(
                        "dimension {dim:?} has length {first_len} in {first:?}, and {len} in {name:?}"
                    ));
                }
            }
        }
    }
    Ok(())
}

/// Checks that one member's contribution is well formed. `record_len` knows the records of its vote.
pub fn is_well_formed(contribution: &Contribution, record_len: impl Fn(u64) -> Option<u64>) -> bool {
    let piece_fits = |piece: &Piece| {
        let end = piece.offset.checked_add(piece.len);
        piece.len > 0 && end.is_some() && end <= record_len(piece.record)
    };
    contribution.variables.iter().all(|variable| {
        let Declared { dtype, form, shape, dims, fill } = &variable.declared;
        let block_fits = |block: &VotedBlock| {
            let mut bounds = shape.clone();
            if let (Form::Appended, Some(rows), Some(count)) =
                (form, bounds.first_mut(), block.region.count.first())
            {
                *rows = *count;
            }
            block.region.fits(&bounds)
                && (matches!(form, Form::Blocks | Form::Ranges) || block.region.count == bounds)
                && block.pieces.iter().all(piece_fits)
                && byte_count(*dtype, &block.region.count)
                    == Ok(block.pieces.iter().map(|piece| piece.len).sum())
        };
        names::check_variable(&variable.name).is_ok()
            && byte_count(*dtype, shape).is_ok()
            && (*form != Form::Appended || shape.first() == Some(&0))
            && dims.as_ref().is_none_or(|dims| dims.len() == shape.len())
            && fill.as_ref().is_none_or(|fill| fill.len() == dtype.size())
            && !variable.blocks.is_empty()
            && variable.blocks.iter().all(block_fits)
    })
}
