//! The root's check: joins the members' contributions into a manifest, or says why they make no step.

use std::{collections::BTreeMap, sync::Arc};

use millpond_model::{Attrs, BlockMeta, ClientId, RecordId, StepMeta, VariableMeta, byte_count, names};

use crate::{
    manifest::Manifest,
    overlap,
    vote::{Contribution, Declared, Form, Piece, Pieces, VotedBlock},
};

/// One rank's part. Parts come in rank order.
pub struct Part<'a> {
    pub client: ClientId,
    pub contribution: &'a Contribution,
    /// A hash of each whole array, by the variable's position in the contribution.
    pub digests: Option<&'a BTreeMap<usize, u128>>,
}

struct Gathered<'a> {
    declared: Declared,
    first_rank: u32,
    digest: Option<u128>,
    blocks: Vec<(u32, &'a VotedBlock)>,
    /// The first rank whose whole array differs from `first_rank`'s.
    differs: Option<u32>,
}

/// Each part has been checked alone when it arrived. The error is the reason for the abort.
pub fn assemble(parts: &[Part]) -> Result<Manifest, String> {
    let mut attrs = Attrs::new();
    let mut gathered = BTreeMap::<&str, Gathered>::new();
    for (rank, part) in (0..).zip(parts) {
        for (name, value) in &part.contribution.attrs {
            attrs.entry(name.clone()).or_insert_with(|| value.clone());
        }
        for (position, variable) in part.contribution.variables.iter().enumerate() {
            let digest = part.digests.and_then(|digests| digests.get(&position).copied());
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
            all.blocks.extend(variable.blocks.iter().map(|block| (rank, block)));
        }
    }

    let mut records = BTreeMap::new();
    let (mut variables, mut pieces) = (Vec::new(), Vec::new());
    for (&name, all) in &gathered {
        if let Some(group) = names::groups_of(name).find(|group| gathered.contains_key(group)) {
            return Err(format!("{group:?} is a variable, and so cannot be the group that holds {name:?}"));
        }
        variables.push(lay_out(name, all)?);
        let stored = if all.declared.form == Form::Whole { 1 } else { all.blocks.len() };
        let mut renumber = |rank: u32, piece: &Piece| {
            let id = RecordId { client: parts[rank as usize].client, number: piece.record };
            let position = records.len() as u64;
            Piece { record: *records.entry(id).or_insert(position), ..*piece }
        };
        let blocks = all.blocks[..stored].iter();
        let mut own: Vec<Pieces> = blocks
            .map(|(rank, block)| block.pieces.iter().map(|piece| renumber(*rank, piece)).collect())
            .collect();
        own.resize(all.blocks.len(), Pieces::new());
        pieces.push(own);
    }
    check_dimensions(&variables)?;

    let mut records: Vec<_> = records.into_iter().collect();
    records.sort_unstable_by_key(|&(_, position)| position);
    let meta = Arc::new(StepMeta { ranks: parts.len() as u32, attrs, variables });
    Ok(Manifest { meta, records: records.into_iter().map(|(id, _)| id).collect(), pieces })
}

fn lay_out(name: &str, all: &Gathered) -> Result<VariableMeta, String> {
    let Declared { dtype, form, mut shape, dims, fill } = all.declared.clone();
    let mut blocks: Vec<_> = all
        .blocks
        .iter()
        .map(|(rank, block)| BlockMeta { rank: *rank, region: block.region.clone() })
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
            if fill.is_none() && written < all {
                return Err(format!(
                    "{name:?} has a hole: no rank wrote {} of the {all} elements of its shape {shape:?}; \
                     give fill to allow holes",
                    all - written
                ));
            }
        }
    }
    let dims = dims.unwrap_or_else(|| {
        let leaf = name.rsplit('/').next().unwrap_or(name);
        (0..shape.len()).map(|axis| format!("{leaf}_{axis}")).collect()
    });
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
                && (*form == Form::Blocks || block.region.count == bounds)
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
